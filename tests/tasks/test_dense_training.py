"""A detector that could not answer its data is refused before it trains."""

import json
import re

import pytest

from helpers import encoded, prepared, texture, train_here, write_files
from kfvision.errors import InputError
from kfvision.inference.bundle import Bundle
from kfvision.inference.predictor import Predictor
from kfvision.launch.spec import describe_job
from tiny_tasks import TINY_TASKS


def detector(*settings):
    return TINY_TASKS["detect"].task(
        "data.val_share=0", "checkpoint.best_by=[]", "train.max_steps=1", "train.batch_size=2", *settings
    )


def write_set(folder, count, dense_split):
    for number, split in enumerate(("train", "test")):
        names = [f"{split}/{at}.png" for at in range(3)]
        boxes = [(0, at) for at in range(count if split == dense_split else 2)] + [(1, 0), (2, 0)]
        content = {
            "images": [{"id": at, "file_name": f"{at}.png", "width": 160, "height": 120} for at in range(3)],
            "annotations": [
                {"id": number, "image_id": image, "category_id": 1, "bbox": [at % 20 * 8, at // 20 * 8, 6, 6]}
                for number, (image, at) in enumerate(boxes)
            ],
            "categories": [{"id": 1, "name": "cell"}],
        }
        write_files(folder, {name: encoded(texture(10 * number + at)) for at, name in enumerate(names)})
        write_files(folder, {f"{split}/annotations.json": json.dumps(content).encode()})
    return folder


@pytest.mark.parametrize(
    ("count", "split", "settings", "keys"),
    [
        (13, "test", (), ["model.queries"]),
        (25, "train", ("model.queries=40",), ["model.detections"]),
        (290, "train", (), ["model.queries", "model.detections", "data.size"]),
        (
            200,
            "test",
            ("model.queries=200", "model.detections=200", "data.max_size=96"),
            ["data.size", "data.max_size"],
        ),
    ],
)
def test_the_refusal_names_the_keys_with_which_the_model_gives_enough_boxes(count, split, settings, keys, tmp_path):
    data, task = write_set(tmp_path / "data", count, split), detector(*settings)
    with pytest.raises(InputError, match=f"{split}/0.png has {count} objects") as refusal:
        describe_job(task, prepared(task, data, tmp_path / "workspace")[0])
    remedy = re.findall(r"-o (\S+=\d+)", str(refusal.value))
    assert [setting.partition("=")[0] for setting in remedy] == keys

    task = detector(*settings, *remedy)
    bundle = Bundle(train_here(task, prepared(task, data, tmp_path / "workspace")[0]).folder.bundle)
    (prediction,) = Predictor(bundle).predict([(data / split / "0.png").read_bytes()])
    assert len(prediction["boxes"]) >= count


def test_as_many_objects_as_queries_are_accepted(tmp_path):
    task = detector()
    dataset, _ = prepared(task, write_set(tmp_path / "data", 12, "train"), tmp_path / "workspace")
    assert describe_job(task, dataset).recipe["model"]["queries"] == 12
