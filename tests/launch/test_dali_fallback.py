"""DALI's decoder fails at the first batch, as it has on some GPUs. The fault is put into its CPU path."""

import pytest

from helpers import needs_dali
from real_workers import WITH_TESTS, Training

pytestmark = [pytest.mark.faults, needs_dali]

BROKEN = """
import os, signal, sys

if "kfvision.launch.worker" in sys.orig_argv:
    from nvidia.dali import Pipeline

    def fail(self):
        if os.environ["DALI_FAULT"] == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        raise RuntimeError("Critical error in pipeline:\\nNVJPEG_STATUS_ALLOCATOR_FAILURE")

    Pipeline.share_outputs = fail
"""
SHORT = "train.max_steps=4", "faults.restarts=0"


def test_the_run_goes_on_with_the_torch_loader_and_says_so(shapes, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BROKEN)
    expected, _ = Training(shapes, tmp_path / "torch", *SHORT, "data.loader=torch").run()
    for fault, words in (("raise", "Critical error in pipeline: NVJPEG_STATUS"), ("crash", "killed by SIGSEGV")):
        settings = {"PYTHONPATH": f"{tmp_path}:{WITH_TESTS}", "DALI_FAULT": fault}
        result, said = Training(shapes, tmp_path / fault, *SHORT, "data.loader=dali", **settings).run()
        assert words in said and "Restarting the workers with the torch loader in place of DALI." in said
        assert result["restarts"] == result["pieces"] == 1
        assert (result["loader"], result["weights_sha256"]) == ("torch", expected["weights_sha256"])
