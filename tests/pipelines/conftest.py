import shutil

import pytest

from helpers import prepared, tiny_task, train_here, write_shapes


@pytest.fixture(scope="session")
def trained(shapes, tmp_path_factory):
    """The folder of a bundle that has a calibration and a reference. Its workspace is not the tests'."""
    from kfvision.inference.bundle import Bundle
    from kfvision.inference.held_out import describe_held_out

    dataset = prepared(tiny_task(), shapes, tmp_path_factory.mktemp("trained"))[0]
    store = train_here(tiny_task(), dataset).folder.bundle
    describe_held_out(Bundle(store), dataset)
    return str(shutil.copytree(store.uri, tmp_path_factory.mktemp("model") / "bundle"))


@pytest.fixture
def photos(tmp_path):
    """30 that no model has met."""
    return write_shapes(tmp_path / "photos", 10, first_seed=500)
