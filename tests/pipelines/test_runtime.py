"""What a component does around its step."""

import re
import subprocess
import sys

from kfvision_pipelines import runtime
from kfvision_pipelines.parameters import as_parameter

IN_A_POD = """
import logging
from unittest.mock import patch
from kfvision_pipelines import runtime

with patch.object(runtime, "is_in_pod"), patch.object(runtime, "Api"), patch.object(runtime, "Site"), runtime.step():
    logging.getLogger("kfvision.steps").warning("Mind the gap.")
"""


def test_in_a_pod_a_line_of_the_log_has_a_time_and_a_level():
    said = subprocess.run([sys.executable, "-c", IN_A_POD], capture_output=True, text=True).stderr
    assert re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d+ WARNING Mind the gap\.\n", said)


def test_a_buckets_escaped_address_reaches_the_library_as_it_was_typed():
    typed = "s3://kfp-workspace/python3 100%25"
    assert as_parameter(typed) != typed and runtime.workspace_of(as_parameter(typed), None) == typed
