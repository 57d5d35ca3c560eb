import itertools
import os
import shutil

import pytest

from support import SHARED_DATA, prepared, tiny_task, write_shapes

for name in [name for name in os.environ if name.startswith(("MLFLOW_", "KFVISION_", "AWS_ACCESS", "AWS_SECRET"))]:
    del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="true",
    NO_PROXY="127.0.0.1,localhost",
)


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="count a skipped test as a failed one")


def pytest_runtest_setup(item):
    if item.get_closest_marker("shared_data") and not SHARED_DATA.is_dir():
        pytest.skip(f"needs the photos in {SHARED_DATA}")
    if item.get_closest_marker("packaging") and not shutil.which("git"):
        pytest.skip("needs git")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--fail-on-skip"):
        report.outcome, report.longrepr = "failed", f"skipped: {report.longrepr[-1]}"
    return report


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """120 pictures in three class folders. Do not change them."""
    return write_shapes(tmp_path_factory.mktemp("shapes"), 40)


@pytest.fixture(scope="session")
def prepared_workspace(shapes, tmp_path_factory):
    return prepared(tiny_task(), shapes, tmp_path_factory.mktemp("prepared"))[0]


@pytest.fixture
def new_dataset(prepared_workspace, tmp_path):
    """Each call gives the shapes, prepared, in a workspace of their own."""
    from kfvision.datasets.manifest import Dataset

    numbers = itertools.count()

    def copy():
        workspace = shutil.copytree(prepared_workspace.workspace.store.uri, tmp_path / f"ws{next(numbers)}")
        return Dataset.open(str(workspace / "datasets" / prepared_workspace.id))

    return copy
