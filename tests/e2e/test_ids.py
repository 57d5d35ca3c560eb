"""Which keys name a training. The ids here were computed by kfvision 0.1.0, and users' workspaces hold them."""

import pytest

from kfvision.identity import content_id
from kfvision.recipe.schema import DataSection, NotInId, Recipe
from kfvision.recipe.settings import schema_keys
from kfvision.tasks import TASKS, load_task

# The hash of a recipe's result keys, and the id of its stored form. A row changes only with its recipe's file.
BUILTIN = {
    "classify-resnet": ("bc1d90f0c71e43064663", "e82fd3dfd282b68c471a"),
    "classify-resnet-small": ("fe89d2f3fffec5b86a70", "aa165e3e0ea735abd1db"),
    "detect": ("11c2ca74dab41c754656", "64bfeeda7150396fb7d1"),
    "detect-small": ("aea5a38d2e3876426acb", "b6e8b74d5ee28b274818"),
    "digits": ("9932848bfcd0fbfbf4bd", "3f3ef6ffc98acfc6e94a"),
    "fastpose-coco": ("e8b78b865a1cd97715dd", "83728cdb0e0a1280af2f"),
    "glore-kinetics": ("29009f54e53370e32065", "4cfeef496a23b978f377"),
    "keypoints": ("851d63da5c7be6fb679a", "83728cdb0e0a1280af2f"),
    "keypoints-small": ("85e4cb0c7d274a812e69", "11e5e5991fd8194478ab"),
    "layout": ("e449cff71174385c9638", "11e5e5991fd8194478ab"),
    "layout-small": ("9d9ac437c94d2b1b580c", "d13c09b7f0b93b79f824"),
    "lgt-net-mp3d": ("2585385f233e56a3d425", "11e5e5991fd8194478ab"),
    "resnet50-imagenet": ("4498c15596986d040426", "11e5e5991fd8194478ab"),
    "resnet50vd-imagenet": ("13f078dd53c0f2923991", "11e5e5991fd8194478ab"),
    "salience-detr-coco": ("63787a9ebe5f0df22d4f", "64bfeeda7150396fb7d1"),
    "video": ("7e286d7f0881b6546f0c", "1b7e4bd542a5a192fe4a"),
    "video-small": ("8ce512bf8aa1fba2fb72", "4fca300c8203370faa59"),
}
IDLE_SECTIONS = {"name", "checkpoint", "distributed", "faults", "log", "profile", "retrain", "gate", "decide", "deploy"}
IDLE_DATA = {"decoder", "encoding", "max_bad", "test_share", "val_share", "example", "text_encoding", "delimiter"}
IDLE_DATA |= {"format", "root", "exclude", "drop_classes", "merge_classes", "missing_labels"}
IDLE_DATA |= {f"{role}_column" for role in ("label", "path", "split", "group")}
IDLE_DATA |= {"label_columns", "label_separator"}
IDLE_KEYS = {("train", "device"), ("train", "resume_from"), ("model", "checkpoint")}
IDLE_KEYS |= {("data", name) for name in IDLE_DATA}


@pytest.mark.parametrize("name", BUILTIN)
def test_a_builtin_recipe_keeps_its_ids(name):
    task = load_task(name, ["train.balance=none"])  # as `auto` comes to for even classes
    assert (content_id(task.recipe.result_keys()), task.stored_form().id) == BUILTIN[name]


@pytest.mark.parametrize(
    ("name", "step", "released"),
    [
        ("fastpose-coco", ["data.pixel_indices=false"], "dd98b8233339c1868caf"),
        ("salience-detr-coco", ["train.batch_size=16", "data.pool_size=null"], "2ccc600b6058d2d3b329"),
    ],
)
def test_the_changelogs_step_gives_a_changed_recipe_its_released_id(name, step, released):
    assert content_id(load_task(name, step).recipe.result_keys()) == released


def with_another_value(section, path):
    name, *rest = path
    return section.model_copy(update={name: with_another_value(getattr(section, name), rest) if rest else "other"})


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
@pytest.mark.parametrize("task", TASKS)
def test_every_key_enters_the_id_but_those_that_change_no_weights(task):
    recipe = load_task(task, ["model.pretrained=false"]).recipe
    paths = [path for path, _ in schema_keys(type(recipe))]
    idle = {path for path in paths if with_another_value(recipe, path).result_keys() == recipe.result_keys()}
    assert idle == {path for path in paths if path[0] in IDLE_SECTIONS or path in IDLE_KEYS}


def test_the_keys_of_a_users_own_task_enter_the_id_unless_they_declare_otherwise():
    class OwnData(DataSection):
        radius: int = 1
        sheet: NotInId[str] = ""
        max_bad: float = 0.5  # only another default

    class OwnRecipe(Recipe):
        data: OwnData
        margin: int = 0

    shared = {"task": "own:Task", "model": {"name": "net"}}
    recipe = OwnRecipe(**shared, name="x", data={"radius": 2, "sheet": "b", "max_bad": 0}, margin=3)
    assert recipe.result_keys() == shared | {"data": {"radius": 2}, "margin": 3}
