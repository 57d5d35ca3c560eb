"""Runs the shell blocks of the docs."""

import re
import subprocess

from helpers import REPOSITORY


def follow(page, containing, own_values, **keywords):
    """Runs that shell block, with the reader's own values in place of its examples."""
    blocks = re.findall(r"```sh\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)
    (script,) = (block for block in blocks if containing in block)
    for example, own in own_values.items():
        assert example in script
        script = script.replace(example, own)
    done = subprocess.run(["bash", "-ec", script], cwd=REPOSITORY, capture_output=True, text=True, **keywords)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
