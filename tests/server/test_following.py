"""Registered versions: an alias is followed, and what an earlier release stored is served."""

import json
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path

import pytest

from helpers import wait_for
from kfvision.errors import InputError
from kfvision.inference.bundle import WEIGHTS, Bundle
from kfvision.inference.decision import Calibration
from kfvision.registry.client import connect
from kfvision.registry.runs import TrainingRun
from kfvision.registry.thresholds import store_threshold
from kfvision.registry.versions import BUNDLE_IN_MODEL, CHAMPION, Registry
from kfvision.server import following
from kfvision.storage import open_store
from kfvision.workspace import Workspace
from live_server import PHOTOS, as_predict_gives, in_base64, served
from stored_workspace import STORED
from tiny_tasks import untrained


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return Workspace.create(str(tmp_path_factory.mktemp("workspace")))


@pytest.fixture
def registry(workspace, request):
    with connect(workspace) as client:
        yield Registry(client, request.node.name[:40])


@pytest.fixture
def new_champion(workspace, registry, tmp_path):
    def register(model=None, **tags):
        training = f"{registry.name}-{len(list(registry.versions()))}"
        if not model:
            untrained("classify", (model := tmp_path / training) / BUNDLE_IN_MODEL)
        run = TrainingRun(registry.client, workspace, registry.name, training)
        bundle = Bundle(open_store(str(model / BUNDLE_IN_MODEL)))
        tags |= {"training": training, "weights_sha256": bundle.weights_sha256}
        version = registry.add_version(run.log_model(model), run.id, tags)
        registry.set_alias(CHAMPION, version)
        return version, bundle

    return register


def version_that_answers(client):
    client.follower.follow()
    return client.post(data=PHOTOS[0]).json()["model"]["version"]


def test_it_follows_a_promotion_and_a_rollback_under_requests_and_fails_none(workspace, registry, new_champion):
    first, bundle = new_champion()
    wanted, streams, is_over = {1: as_predict_gives(bundle.store.uri, PHOTOS[:1])}, ([], []), []

    def ask(answers):
        while not is_over:
            answers.append(client.post(data=PHOTOS[0]).json())

    def wait_for_version(number):
        client.follower.follow()
        wait_for(lambda: all(one and one[-1]["model"]["version"] == number for one in streams), 60)

    with served(f"models:/{registry.name}@champion", workspace.store.uri) as client, ThreadPoolExecutor() as threads:
        asking = [threads.submit(ask, answers) for answers in streams]
        try:
            wait_for_version(1)
            wanted[2] = as_predict_gives(new_champion()[1].store.uri, PHOTOS[:1])
            wait_for_version(2)
            registry.set_alias(CHAMPION, first)
            wait_for_version(1)
        finally:
            is_over.append(True)
        assert [one.result() for one in asking] == [None, None]
        client.follower.follow()
        assert len(client.follower._users) == 1 and client.metric("kfvision_model_info", version="1") == 1
    for answers in streams:
        assert [number for number, _ in groupby(one["model"]["version"] for one in answers)] == [1, 2, 1]
        assert all(one["predictions"] == wanted[one["model"]["version"]] for one in answers)
        assert all(one["predictions"] != wanted[3 - one["model"]["version"]] for one in answers)


def test_a_request_ends_with_the_version_that_it_began_with(workspace, registry, new_champion):
    new_champion()
    with served(f"models:/{registry.name}@champion", workspace.store.uri) as client:
        connection = client.connection()
        connection.request("POST", "/predict", PHOTOS[0][:9], {"Content-Length": str(len(PHOTOS[0]))})
        client.wait_until_it_holds(1)
        new_champion()
        assert version_that_answers(client) == 2
        connection.send(PHOTOS[0][9:])
        answer = json.load(connection.getresponse())
        assert answer["model"]["version"] == 1 and "label" in answer["predictions"][0]


def test_a_new_threshold_of_the_same_version_is_followed(workspace, registry, new_champion):
    (version, bundle), reference = new_champion(), f"models:/{registry.name}@champion"
    Calibration.fit([(0.1, True)] * 50, 50, 50).write(bundle.store)
    with served(reference, workspace.store.uri) as client:
        assert "accepted" not in client.post(data=PHOTOS[0]).json()["predictions"][0]
        for precision, is_accepted in ((0.5, True), (0.999, False)):
            store_threshold(registry, version, bundle, precision)
            client.follower.follow()
            answers = client.post(data=PHOTOS[0]).json()["predictions"]
            assert answers == as_predict_gives(reference, PHOTOS[:1], workspace.store.uri)
            assert answers[0]["accepted"] is is_accepted and "confidence" in answers[0]


def test_a_version_that_is_not_whole_never_answers(workspace, registry, new_champion, monkeypatch, capsys):
    new_champion()
    with served(f"models:/{registry.name}@champion", workspace.store.uri) as client:
        new_champion(failed_check="does not predict what was evaluated.")
        assert version_that_answers(client) == 1
        registry.delete_alias(CHAMPION)
        assert version_that_answers(client) == 1
        _, bundle = new_champion()
        source = registry.client.get_model_version_download_uri(registry.name, "3")
        stored = Path(open_store(source).uri, BUNDLE_IN_MODEL, WEIGHTS)
        stored.write_bytes(stored.read_bytes()[:-4] + b"\1\2\3\4")
        assert version_that_answers(client) == version_that_answers(client) == 1
        assert client.metric("kfvision_behind_alias") == 1
        assert capsys.readouterr().err.count("weights.safetensors is damaged") == 1
        with pytest.raises(InputError, match="is damaged"), served(f"models:/{registry.name}/3", workspace.store.uri):
            pass
        shutil.copy(bundle.store.local_path(WEIGHTS), stored)
        monkeypatch.setattr(following, "_RETRY_S", 0)
        assert version_that_answers(client) == 3 and client.metric("kfvision_behind_alias") == 0


def test_a_version_of_the_first_release_is_served_and_a_number_stays(workspace, registry, new_champion, tmp_path):
    for name in ("workspace.tar.xz", "mlflow-model.tar.xz"):
        with tarfile.open(STORED / "0.1.0" / name) as archive:
            archive.extractall(tmp_path, filter="data")
    stored = json.loads((tmp_path / "answers.json").read_text())["predictions"]
    files = [in_base64((tmp_path / one["path"]).read_bytes()) for one in stored]
    image, path = {"name": "image", "datatype": "BYTES", "shape": [len(files)], "data": files}, registry.name
    new_champion(tmp_path / "model")
    with served(f"models:/{registry.name}/1", workspace.store.uri) as client:
        new_champion()
        assert version_that_answers(client) == 1
        answer = client.post(f"/v2/models/{path}/versions/1/infer", json={"inputs": [image]}).json()
        assert client.get(f"/v2/models/{path}").json()["versions"] == [answer["model_version"]] == ["1"]
        assert client.get(f"/v2/models/{path}/versions/2/ready").status_code == 404
    for now, then in zip(map(json.loads, answer["outputs"][0]["data"]), stored, strict=True):
        assert now["label"] == then["label"] and now["score"] == pytest.approx(then["score"], abs=0.01)
