"""Drift: its tests against SciPy's and known rates, and the step on pictures that have and have not changed."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter
from scipy.stats import fisher_exact, mannwhitneyu

from helpers import COLOURS, SMALL_NET, encoded, prepared, texture, tiny_task, train_here, write_files, write_shapes
from kfvision import api
from kfvision.errors import InputError
from kfvision.inference.bundle import Bundle
from kfvision.inference.predictor import Predictor
from kfvision.inference.reference import Sightings
from kfvision.review import two_samples
from kfvision.review.drift import compare
from kfvision.storage import open_store
from tiny_detectors import tiny_detector
from tiny_tasks import TINY_TASKS, untrained
from webhook_receiver import receiving_posts


def test_one_column_gives_the_p_values_of_the_classical_tests():
    random = np.random.default_rng(0)
    first, second = random.normal(size=(40, 1)), random.normal(0.4, size=(60, 1))
    assert two_samples.differing_ranks(first, second)[0] == pytest.approx(
        mannwhitneyu(first, second).pvalue[0], abs=0.02
    )
    first, second = (np.arange(50)[:, None] < count for count in (10, 18))
    assert two_samples.differing_column(first, second)[0] == pytest.approx(
        fisher_exact([[10, 40], [18, 32]]).pvalue, abs=0.02
    )


def sightings(random, count, shift=0.0):
    features, traits = random.normal(shift, size=(count, 8)), random.exponential(size=(count, 4))
    return Sightings(
        [random.bytes(32) for _ in range(count)], features, traits, [[one] for one in random.choice(list("abc"), count)]
    )


def test_false_alarms_keep_their_rate_and_a_shift_is_found(monkeypatch):
    monkeypatch.setattr(two_samples, "PERMUTATIONS", 199)
    random = np.random.default_rng(0)
    alarms = [compare(sightings(random, 30), sightings(random, 15))[0].p_value <= 0.2 for _ in range(400)]
    assert 0.1 < np.mean(alarms) < 0.24
    reference, shifted = sightings(random, 30), sightings(random, 15, shift=1.5)
    assert compare(reference, shifted)[0][:2] == ("features", 4 / 200)
    assert "features" not in [one.test for one in compare(reference, shifted, met=set(shifted.keys))]


def test_pictures_that_are_all_the_same_are_no_drift():
    same = Sightings([b""] * 9, np.ones((9, 5)), np.ones((9, 4)), [["a"]] * 9)
    assert [one.p_value for one in compare(same, same)] == [1, 1, 1]


@pytest.mark.parametrize("task", [*TINY_TASKS, pytest.param("detr", marks=pytest.mark.long)])
def test_a_files_features_are_the_networks_and_do_not_depend_on_its_batch(task, tmp_path, monkeypatch):
    if task == "detr":
        tiny = tiny_detector(task, tmp_path / "checkpoint")
        data = tiny.write(tmp_path / "data")
        bundle = Bundle(train_here(tiny.task(), prepared(tiny.task(), data, tmp_path / "ws")[0]).folder.bundle)
    else:
        untrained(task, tmp_path / "model")
        bundle, data = Bundle(open_store(str(tmp_path / "model"))), TINY_TASKS[task].write(tmp_path / "data")
    monkeypatch.setattr("kfvision.inference.predictor._THUMBNAIL", None)  # the stand-in must not be needed
    files = [(path.read_bytes(), None) for path in sorted(data.rglob("*.[pjm][np][g4]"))[:3]]
    with Predictor(bundle) as predictor:
        together, (alone,) = list(predictor.examine(files)), predictor.examine(files[1:2])
    distances = [np.abs(one.features.astype(float) - alone.features).max() for one in together]
    assert distances[1] < 0.1 * min(distances[0], distances[2])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """It has no reference yet, as after `kfvision train`."""
    folder, task = tmp_path_factory.mktemp("drift"), tiny_task(SMALL_NET, "data.val_share=0.3")
    return train_here(task, prepared(task, write_shapes(folder / "data", 40), folder / "ws")[0]).folder.bundle.uri


def drift(model, data, **keywords):
    return api.drift(model, data=data, workspace=Path(model).parents[2], **keywords).drift


def test_only_a_change_is_told_to_the_webhook_and_the_strangers_are_shown(trained, tmp_path, monkeypatch):
    data = write_shapes(tmp_path / "new", 15, first_seed=100)
    with receiving_posts("127.0.0.1") as (address, posts):
        monkeypatch.setenv("KFVISION_WEBHOOK_URL", address)
        same = drift(trained, data)
        assert not same.drifted and same.samples == 45 and not posts.read_text()
        write_files(data, {f"<b>{n}.png": encoded(Image.new("RGB", (48, 48), (n, n, n))) for n in range(24)})
        changed = drift(trained, data)
        (post,) = map(json.loads, posts.read_text().splitlines())
    assert changed.drifted and (post["event"], post["p_value"], post["page"]) == (
        "drift",
        changed.p_value,
        changed.page,
    )
    assert all(one["path"].startswith("<b>") for one in changed.least_alike[:10])
    page = Path(changed.page).read_text()
    assert page.count("data:image/jpeg") == 24 and "&lt;b&gt;0.png" in page and "<b>0.png" not in page


def test_it_names_what_has_changed(trained, tmp_path):
    for path in write_shapes(tmp_path / "blurred", 15, first_seed=100).rglob("*.png"):
        Image.open(path).filter(ImageFilter.GaussianBlur(1)).save(path)
    assert "median sharpness" in drift(trained, tmp_path / "blurred").text
    found = drift(trained, write_shapes(tmp_path / "red", 45, 100, {"red": COLOURS["red"]}))
    assert found.drifted and any("'red' is predicted 100 times" in one["detail"] for one in found.tests)


def test_a_frozen_camera_is_a_drift_and_a_stray_copy_counts_once(trained, tmp_path):
    data = write_shapes(tmp_path / "new", 5, first_seed=100)
    content = (data / "red/100.png").read_bytes()
    assert drift(trained, write_files(data, {"copy.png": content})).samples == 15
    assert drift(trained, write_files(data, {f"frame {number}.png": content for number in range(60)})).drifted


def test_a_detector_whose_reference_is_in_the_workspace_counts_boxes_as_the_reference_does(tmp_path):
    tiny, workspace = TINY_TASKS["detect"], tmp_path / "ws"
    data = tiny.write(tmp_path / "data")
    own = train_here(tiny.task(), prepared(tiny.task(), data, workspace)[0]).folder.bundle.uri
    copy = shutil.copytree(own, tmp_path / "copy")
    assert api.drift(copy, data=data, workspace=workspace).drift.tests == drift(own, data).tests


def test_the_reference_travels_with_the_bundle_and_holds_no_training_picture(trained, tmp_path):
    data = write_files(tmp_path / "one", {"a.png": encoded(texture(0))})
    expected = drift(trained, data)
    copy = shutil.copytree(trained, tmp_path / "copy")
    assert api.drift(copy, data=data, workspace=tmp_path / "other").drift.p_value == expected.p_value
    bundle = Bundle(open_store(str(copy)))
    keys = set(Sightings.read(bundle.store).keys)
    assert not keys & bundle.trained_keys() and len(keys) + len(bundle.trained_keys()) == 120
    (copy / "reference.parquet").unlink()
    with pytest.raises(InputError, match=r"has no reference.*Give the --workspace that trained it"):
        api.drift(copy, data=data, workspace=tmp_path / "other")
    with pytest.raises(InputError, match="--level is 5"):
        drift(trained, data, level=5)
