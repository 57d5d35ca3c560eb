"""A version is served only if it answers its stored test samples as it did when it was evaluated."""

import json
from pathlib import Path

import pytest
import torch

from helpers import SMALL_NET, prepared, tiny_task, train_here
from kfvision.errors import InputError
from kfvision.inference import agreement
from kfvision.inference.agreement import CHECK_SAMPLES, choose_check_samples, read_check_samples, write_check_samples
from kfvision.inference.bundle import Bundle
from kfvision.inference.predictor import Predictor, load_module
from kfvision.inference.scoring import read_scores, score_test_split
from kfvision.registry.check_samples import store_check_samples
from kfvision.registry.client import connect
from kfvision.registry.versions import Registry
from kfvision.server.fetching import fetch
from kfvision.storage import open_store
from kfvision.system import user_code
from live_server import served
from stored_version import add_version, unpack_first_release
from tiny_tasks import TINY_TASKS


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return unpack_first_release(tmp_path_factory.mktemp("first-release"))


@pytest.fixture
def registry(old, request):
    with connect(old.workspace) as client:
        yield Registry(client, request.node.name[:40])


@pytest.fixture
def version(old, registry, tmp_path):
    added = add_version(registry, old.workspace, old.model)
    store_check_samples(registry, added, [str(tmp_path / "another"), old.workspace.store.uri])
    return registry.get(number=added.number)


def fetched(old, registry, version, folder):
    fetch(f"models:/{registry.name}/1", version.tags["weights_sha256"], str(folder), old.workspace.store.uri)
    return folder


def with_other_weights(monkeypatch):
    """As a library would that computes something else. No checksum sees that."""

    def load(bundle, method):
        with torch.no_grad():
            for parameter in (model := load_module(bundle, method)).parameters():
                parameter.mul_(-1.5).add_(0.1)
        return model

    monkeypatch.setattr("kfvision.inference.predictor.load_module", load)


def test_a_fetched_version_of_the_first_release_answers_under_its_name(old, registry, version, tmp_path, capsys):
    with served(fetched(old, registry, version, tmp_path)) as client:
        answer = client.post(data=old.photo).json()
    assert answer["model"] == {"name": registry.name, "version": 1}
    assert answer["predictions"][0]["score"] == pytest.approx(old.prediction["score"], abs=0.01)
    assert f"answers {version.tags['check_samples']} test samples" in capsys.readouterr().err
    photos = {path.read_bytes() for path in old.model.parent.glob("shapes/*/*.png")}
    assert set() < {one.content for one in read_check_samples(open_store(str(tmp_path)))} < photos
    with registry.download(version) as model:
        assert not list(Path(model).rglob(CHECK_SAMPLES))


def test_one_that_answers_otherwise_is_refused_from_a_folder_and_a_registry(
    old, registry, version, tmp_path, monkeypatch
):
    with_other_weights(monkeypatch)
    for model in (fetched(old, registry, version, tmp_path), f"models:/{registry.name}/1"):
        with pytest.raises(InputError, match="version 1 does not answer"), served(model, old.workspace.store.uri):
            pass
    registry.tag(version, {"check_samples": 0})
    with served(f"models:/{registry.name}/1", old.workspace.store.uri) as client:
        assert client.post(data=old.photo).status_code == 200


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_lost_samples_stop_a_version_until_they_are_stored_again(old, tmp_path, harm):
    with connect(old.workspace) as client:
        registry, workspaces = Registry(client, tmp_path.name), [old.workspace.store.uri]
        store_check_samples(registry, version := add_version(registry, old.workspace, old.model), workspaces)
        run = client.get_run(client.get_model_version(registry.name, "1").run_id)
        harm(Path(open_store(run.info.artifact_uri).uri, CHECK_SAMPLES))
        with pytest.raises(InputError, match=r"Delete the version's tag kfvision\.check_samples"):
            fetched(old, registry, version, tmp_path)
        client.delete_model_version_tag(registry.name, "1", "kfvision.check_samples")
        store_check_samples(registry, registry.get(number=1), workspaces)
        assert read_check_samples(open_store(str(fetched(old, registry, version, tmp_path))))


def test_a_pod_refuses_another_registrys_version_of_that_number(old, registry, version, tmp_path):
    for number, cause in ((1, "has other weights as"), (2, "has no")):
        with pytest.raises(InputError, match=cause):
            fetch(f"models:/{registry.name}/{number}", "0" * 64, str(tmp_path), old.workspace.store.uri)


def test_without_its_dataset_a_version_is_refused_unless_it_was_imported(old, registry, tmp_path):
    with pytest.raises(InputError, match=r"--workspace of its run, or .* deploy \S+ --unchecked"):
        store_check_samples(registry, add_version(registry, old.workspace, old.model), [str(tmp_path)])
    assert "check_samples" not in registry.get(number=1).tags
    store_check_samples(registry, add_version(registry, old.workspace, old.model, imported="a"), [str(tmp_path)])
    assert registry.get(number=2).tags["check_samples"] == "0"


def test_own_code_that_has_changed_is_not_checked_against_itself(shapes, tmp_path, monkeypatch):
    task = tiny_task(SMALL_NET, "train.max_steps=1")
    dataset, _ = prepared(task, shapes, tmp_path / "workspace")
    folder = train_here(task, dataset).folder.bundle
    with monkeypatch.context() as changed:
        changed.setattr(user_code, "source_sha256", lambda _: "of other code")
        assert choose_check_samples(Bundle(folder), dataset) == []
    scores = read_scores(score_test_split(Bundle(folder), dataset, "Evaluating")).table.to_pydict()

    monkeypatch.setattr(user_code, "source_sha256", lambda _: "of other code")
    with_other_weights(monkeypatch)
    write_check_samples(folder, samples := choose_check_samples(Bundle(folder), dataset))
    assert sorted(one.prediction for one in samples) == sorted(scores["prediction"][:8])
    with pytest.raises(InputError, match="does not answer"), served(folder.uri):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("name", TINY_TASKS)
def test_each_task_is_checked_against_what_evaluation_stored(name, tmp_path, monkeypatch):
    task = TINY_TASKS[name].task("train.max_steps=1")
    dataset, _ = prepared(task, TINY_TASKS[name].write(tmp_path / "data"), tmp_path / "workspace")
    bundle = Bundle(train_here(task, dataset).folder.bundle)
    scores = read_scores(score_test_split(bundle, dataset, "Evaluating")).table.to_pydict()
    with monkeypatch.context() as patch:
        patch.delattr(Predictor, "examine")
        samples = choose_check_samples(bundle, dataset)
        patch.setattr(agreement, "_MOST_BYTES", 1)
        assert choose_check_samples(bundle, dataset) == [min(samples, key=lambda one: len(one.content))]
    assert sorted(one.prediction for one in samples) == sorted(scores["prediction"][:8])
    assert all((json.loads(one.extra) is not None) == (name == "keypoints") for one in samples)
    write_check_samples(bundle.store, samples)
    with served(bundle.store.uri) as client:
        assert client.get("/v2/health/ready").status_code == 200
    with_other_weights(monkeypatch)
    with pytest.raises(InputError, match="does not answer"), served(bundle.store.uri):
        pass
