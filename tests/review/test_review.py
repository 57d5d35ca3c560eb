"""`review`, from a model and labelled files to its list and its page."""

import base64
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from typer.testing import CliRunner

from helpers import COLOURS, SMALL_NET, encoded, tiny_task, write_files, write_shapes
from kfvision import api
from kfvision.errors import InputError
from kfvision.inference.predictor import Predictor
from kfvision.inference.weights import write_bundle
from kfvision.launch.starting_weights import pretrained_weights
from kfvision.models import hub
from kfvision.results import ReviewResult
from kfvision.steps.predict import predict
from kfvision.steps.review import review
from kfvision.storage import open_store
from kfvision.tasks import load_task
from kfvision.tasks.detect.box_method import BoxMethod
from kfvision.tasks.reviewer import NOTHING
from kfvision.workspace import Workspace
from kfvision_pipelines.cli.main import app
from synthetic_boxes import as_coco, scene
from synthetic_tags import write_tagged
from tiny_tasks import TINY_TASKS, untrained

NAME = "test_resnet.r160_in1k"


def model_of(task, folder, trained_keys=0, **lineage):
    """Its own weights are zeros, so a review that went by them would find nothing."""
    state = task.method(list(COLOURS)).build_model().state_dict()
    weights, keys = {name: torch.zeros_like(one) for name, one in state.items()}, np.ones((trained_keys, 32), np.uint8)
    write_bundle(open_store(str(folder)), weights, task.recipe.model_dump(mode="json"), list(COLOURS), keys, lineage)
    return folder


def reviewed(model, data, *overrides, **options):
    result = review(str(model), str(data), str(model.parent / "ws"), overrides, **options).summary
    return ReviewResult(**result).to_dict()["review"]


def first(result, count, *keys):
    return sorted(tuple(one[key] for key in keys) for one in result["suspects"][:count])


def publish(workspace):
    (workspace / "weights").mkdir(parents=True)
    torch.manual_seed(0)
    save_file(timm.create_model(NAME).state_dict(), workspace / f"weights/{NAME}.safetensors")


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    def refuse(repository, *_):
        raise hub.NotFetched(repository, "offline", "ws")

    monkeypatch.setattr(hub, "_download", refuse)


@pytest.fixture
def looked_at(monkeypatch):
    contents, examine = [], Predictor.examine

    def recording(self, files):
        files = list(files)
        contents.extend(files)
        return examine(self, files)

    monkeypatch.setattr(Predictor, "examine", recording)
    return contents


@pytest.fixture
def model(tmp_path):
    return model_of(tiny_task(SMALL_NET), tmp_path / "model")


@pytest.fixture
def photos(tmp_path):
    """Two are in the wrong folder."""
    folder = write_shapes(tmp_path / "photos", 15)
    (folder / "red/3.png").rename(folder / "blue/<b>.png")
    (folder / "green/7.png").rename(folder / "red/x.png")
    return folder


WRONG = [("blue/<b>.png", "blue", "red"), ("red/x.png", "red", "green")]


def test_wrong_classes_come_first_and_after_relabelling_nothing_is_computed(model, photos, looked_at):
    result = reviewed(model, photos)
    assert first(result, 2, "path", "label", "suggested") == WRONG
    assert (result["likely_wrong"], result["checked"], len(result["suspects"]), len(looked_at)) == (2, 45, 45, 45)
    assert (result["agreement"], result["baseline"]) == pytest.approx((43 / 45, 16 / 45), abs=1e-4)
    assert result["features"] == "small copies of the pixels"
    scores = [one["score"] for one in result["suspects"]]
    assert scores == sorted(scores, reverse=True)
    page = Path(result["page"]).read_text()
    assert "blue/&lt;b&gt;.png" in page and "labelled blue, looks like red" in page

    (photos / "red/x.png").rename(photos / "green/x.png")
    again = reviewed(model, photos, count=1)
    assert (first(again, 9, "path"), again["likely_wrong"], len(looked_at)) == ([("blue/<b>.png",)], 1, 45)


def test_all_versions_share_the_features_of_their_published_weights(photos, tmp_path, looked_at):
    publish(tmp_path / "ws")
    for at, keys in enumerate([(), ("optimizer.lr=0.1", "data.merge_classes={pink: red}")]):
        result = reviewed(model_of(tiny_task("model.pretrained=true", *keys), tmp_path / f"model{at}"), photos)
        assert first(result, 2, "path", "label", "suggested") == WRONG
        assert (result["features"], len(looked_at)) == (f"the frozen features of {NAME}", 45)


def test_a_probe_is_reviewed_on_the_features_that_its_predictions_stored(photos, tmp_path, looked_at):
    task = tiny_task(f"model.name={NAME}", "model.pretrained=true", "model.probe=true", "train.epochs=0")
    probe = model_of(task, tmp_path / "model", starting_weights={"source": NAME})
    predict(str(probe), str(photos), str(tmp_path / "table.csv"), str(tmp_path / "ws"))
    result = reviewed(probe, photos)
    assert (result["features"], len(looked_at)) == (f"the frozen features of {NAME}", 45)
    assert not result["reliable"] and not result["likely_wrong"] and "may miss many" in result["text"]


def test_starting_weights_that_have_met_labels_are_passed_over(photos, tmp_path, caplog):
    earlier = model_of(tiny_task(), tmp_path / "earlier", trained_keys=1)
    result = reviewed(model_of(tiny_task(f"model.pretrained={earlier}"), tmp_path / "model"), photos)
    assert result["features"] == "small copies of the pixels"
    assert f"kfvision fetch hf-hub:timm/{NAME}" in caplog.text


def test_a_starting_file_counts_as_it_was_when_the_model_was_trained(photos, tmp_path):
    file, task = (
        tmp_path / "best.safetensors",
        tiny_task(f"model.name={NAME}", f"model.pretrained={tmp_path}/best.safetensors"),
    )
    save_file(timm.create_model(NAME).state_dict(), file)
    start = pretrained_weights(task, Workspace.create(str(tmp_path / "ws")))
    model = model_of(task, tmp_path / "model", starting_weights={"source": start.source, "sha256": start.sha256})
    save_file(timm.create_model(NAME).state_dict(), file)  # as if trained on these labels since
    elsewhere = api.review(model, data=photos, workspace=tmp_path / "other")
    assert elsewhere.review["features"] == "small copies of the pixels"
    file.unlink()
    assert reviewed(model, photos)["features"] == f"the frozen features of {file}"


def test_copies_and_groups_cannot_vouch_for_each_other(model, tmp_path):
    folder = write_shapes(tmp_path / "photos", 15)
    rows = [f"{name}/{at}.png,{name},{name}{at}" for name in COLOURS for at in range(1, 15)]
    burst = np.array(Image.open(folder / "red/0.png"))
    for at in range(6):
        burst[0, 0] = at
        write_files(folder, {f"burst/{at}.png": encoded(Image.fromarray(burst))})
        rows.append(f"burst/{at}.png,blue,burst")
    for original, copy, label in ("burst/0.png", "same.png", "blue"), ("green/1.png", "other.png", "red"):
        shutil.copy(folder / original, folder / copy)
        rows.append(f"{copy},{label},{copy}")
    (folder / "labels.csv").write_text("\n".join(["file,label,group", *rows]))

    result = reviewed(model, folder / "labels.csv")
    expected = [(f"burst/{at}.png", "red", [] if at else ["same.png"]) for at in range(6)]
    assert first(result, 7, "path", "suggested", "copies") == [*expected, ("other.png", "green", [])]
    assert "different labels: 1, such as green/1.png and other.png." in " ".join(result["notes"])
    ungrouped = reviewed(model, folder / "labels.csv", "data.group_column=none")
    scores = [{one["path"]: one["score"] for one in each["suspects"]}["burst/1.png"] for each in (result, ungrouped)]
    assert scores[0] > 5 * scores[1]


def test_bad_files_are_borne_up_to_max_bad(model, photos):
    write_files(photos, {"red/broken.png": b"no picture", "lonely/1.png": encoded(Image.new("RGB", (40, 40)))})
    result = reviewed(model, photos)
    assert (result["failed"], result["samples"], result["checked"], result["rare_classes"]) == (1, 46, 45, ["lonely"])
    with pytest.raises(InputError, match=r"(?s)red/broken.png.*data.max_bad"):
        reviewed(model, photos, "data.max_bad=0")


def test_what_cannot_be_reviewed_gets_one_clear_error(model, photos, tmp_path):
    with pytest.raises(InputError, match="too few labels"):
        reviewed(model, write_shapes(tmp_path / "few", 2))
    with pytest.raises(InputError, match="with its own recipe"):
        reviewed(model, photos, "data.size=64")
    with pytest.raises(InputError, match="--count is 0"):
        reviewed(model, photos, count=0)
    untrained("layout", tmp_path / "layout")
    with pytest.raises(InputError, match="'layout' cannot be reviewed"):
        reviewed(tmp_path / "layout", photos)


def test_the_command_prints_the_first_suspects_and_the_page(model, photos, tmp_path):
    words = ["review", str(model), "--data", str(photos), "--workspace", str(tmp_path / "ws"), "--count", "2"]
    text, result = CliRunner().invoke(app, words).stdout, json.loads(CliRunner().invoke(app, [*words, "--json"]).stdout)
    assert text.startswith("2 of 45 labels look wrong.") and text.endswith(f"{result['review']['page']}\n")
    assert re.search(r"\d\.\d\d  red/x.png: labelled red, looks like green", text)
    assert first(result["review"], 9, "path", "label", "suggested") == WRONG


def test_a_missing_and_a_wrong_tag_are_found(tmp_path):
    table = write_tagged(tmp_path / "photos", 64) / "labels.csv"
    table.write_text(table.read_text().replace("/3.png,red;green", "/3.png,red").replace("/8.png,", "/8.png,blue"))
    result = reviewed(model_of(TINY_TASKS["multilabel"].task(), tmp_path / "model"), table.parent)
    assert first(result, 2, "path", "label", "suggested", "text") == [
        ("images/3.png", ["red"], ["green", "red"], "seems to lack the tag green"),
        ("images/8.png", ["blue"], [], "seems wrongly tagged blue"),
    ]


def test_videos_are_reviewed_without_published_weights(tmp_path):
    clips = TINY_TASKS["video"].write(tmp_path / "clips")
    result = reviewed(model_of(TINY_TASKS["video"].task(), tmp_path / "model"), clips, count=2)
    assert (result["checked"], result["features"]) == (
        len(list(clips.glob("*/*"))),
        "the features of an untrained network",
    )
    assert all(one["path"].startswith(one["label"]) and one["label"] != one["suggested"] for one in result["suspects"])
    assert Path(result["page"]).read_text().count("data:image/jpeg") == 2


def test_missing_misnamed_and_spurious_boxes_are_found_and_marked(tmp_path, monkeypatch, looked_at):
    scenes = [scene(seed, most=1) for seed in range(90)]
    (missing, lost), (misnamed, named), *_ = [(at, own[0]) for at, (_, own) in enumerate(scenes) if own]
    spurious = next(at for at, (_, own) in enumerate(scenes) if not own)
    other = next(name for name in COLOURS if name != named[0])
    changes = {missing: [], misnamed: [(other, *named[1:])], spurious: [("red", 9, 9, 39, 39)]}
    labels = as_coco([(image, changes.get(at, own)) for at, (image, own) in enumerate(scenes)])
    data = write_files(
        tmp_path / "data", {f"{at}.png": encoded(image) for at, (image, _) in enumerate(scenes)} | labels
    )

    def guess(self, model, batch):
        """The same three places in each image, one of which holds the lost box."""
        boxes = [{"label": "red", "score": 0.1, "box": box} for box in (lost[1:], [2, 2, 30, 30], [40, 40, 70, 70])]
        return [{"boxes": boxes} for _ in batch.samples]

    monkeypatch.setattr(BoxMethod, "predict", guess)
    detector = model_of(TINY_TASKS["detect"].task(), tmp_path / "model")
    result = reviewed(detector, data)
    assert first(result, 3, "kind", "path", "label", "suggested", "box") == [
        ("misnamed", f"{misnamed}.png", other, named[0], list(named[1:])),
        ("missing", f"{missing}.png", None, lost[0], list(lost[1:])),
        ("spurious", f"{spurious}.png", "red", None, [9, 9, 39, 39]),
    ]
    jpeg = re.search(rf'base64,([^"]+)" alt="{missing}.png"', Path(result["page"]).read_text())[1]
    red, green, blue = Image.open(io.BytesIO(base64.b64decode(jpeg))).getpixel((lost[1], (lost[2] + lost[4]) // 2))
    assert min(red, green) > blue + 50

    looked_at.clear()
    assert reviewed(detector, data) == result and not looked_at


def test_a_whole_detector_is_reviewed_with_a_published_backbone():
    reviewer = load_task("detect-pretrained-small").reviewer()
    section = reviewer.observer(reviewer.pretrained).recipe.model
    assert section.pretrained is True and section.name in timm.list_pretrained()


def test_no_box_is_missed_in_a_crowd_or_twice():
    objects = [{"label": "a", "box": [0, 0, 100, 100], "crowd": True}, {"label": "a", "box": [200, 0, 240, 40]}]
    places = (
        [10, 10, 30, 30],
        [202, 0, 240, 42],
        [300, 0, 340, 40],
        [301, 1, 341, 41],
        [400, 0, 400, 40],
        [225, 0, 265, 40],
    )
    prediction = {"boxes": [{"label": "a", "score": 1 - at / 10, "box": box} for at, box in enumerate(places)]}
    reviewer = TINY_TASKS["detect"].task().reviewer()
    labelled, apart, beside = reviewer.items({"objects": objects}, prediction)
    assert (labelled.box, apart.box, beside.box) == ((200, 0, 240, 40), (300, 0, 340, 40), (225, 0, 265, 40))
    assert apart.classes == beside.classes == [NOTHING]
    assert reviewer.odds_of(beside, ["a"]) < reviewer.odds_of(beside, ["b"]) == reviewer.odds_of(apart, ["a"])
