"""A version's tags name the weights at the start of its line, and their licence if that is known."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save

from kfvision.models.hub import checked_sha256
from kfvision.registry.origin import starting_tags
from kfvision.registry.versions import Version
from kfvision.storage import open_store
from kfvision.storage.records import read_record, write_record

FREE, NOT_FREE = "resnet18.a1_in1k", "convnextv2_atto.fcmae"
NO_VERSIONS = SimpleNamespace(version_of=lambda _: None)


@pytest.fixture
def weights(tmp_path):
    return open_store(str(tmp_path))


def published(weights, name, seed=0):
    weights.write(f"{name}.safetensors", save({"w": np.random.RandomState(seed).rand(4000)}))
    return {"source": name, "sha256": checked_sha256(weights, f"{name}.safetensors")}


def copied_bundle(weights, name, start):
    write_record(
        weights, f"copies/{name}/bundle.json", "bundle", {"lineage": {"training_id": name, "starting_weights": start}}
    )
    return {"source": name, "sha256": name}


def origin(start, weights, registry=NO_VERSIONS):
    tags = starting_tags({"starting_weights": start}, weights, registry)
    assert tags["starting_weights"] == start["source"]
    return tags["starting_weights.origin"], tags["starting_weights.licence"]


def test_the_licence_is_timms_and_reading_it_needs_no_timm(weights, monkeypatch):
    names = [FREE, NOT_FREE, "someone--resnet18.a1_in1k", "resnet18.mine"]
    starts = [published(weights, name, seed) for seed, name in enumerate(names)]
    monkeypatch.setitem(sys.modules, "timm.models", None)
    assert [origin(start, weights)[1] for start in starts] == ["apache-2.0", "cc-by-nc-4.0", "unknown", "unknown"]
    assert starting_tags({"starting_weights": None}, weights, NO_VERSIONS) == {}


def test_a_file_of_an_earlier_release_gets_its_licence_and_a_replaced_one_has_none(weights):
    start, key = published(weights, FREE), f"{FREE}.safetensors.json"
    record = read_record(weights, key, "starting-point")
    write_record(weights, key, "starting-point", {name: record[name] for name in ("sha256", "pieces")})
    assert origin(start, weights) == (FREE, "apache-2.0")
    assert origin(published(weights, FREE, seed=1), weights) == (FREE, "unknown")


def test_a_model_hands_down_what_it_started_from(weights):
    grandparent = copied_bundle(weights, "a", published(weights, NOT_FREE))
    assert origin(copied_bundle(weights, "b", grandparent), weights) == (NOT_FREE, "cc-by-nc-4.0")
    assert origin(copied_bundle(weights, "c", None), weights) == ("c", "unknown")
    foreign = copied_bundle(weights, "d", {"source": FREE, "sha256": "elsewhere"})
    assert origin(foreign, weights) == (FREE, "unknown")
    version = Version(1, {"starting_weights.origin": FREE, "starting_weights.licence": "apache-2.0"})
    assert origin(foreign, weights, SimpleNamespace(version_of={"d": version}.get)) == (FREE, "apache-2.0")
