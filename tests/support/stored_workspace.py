"""`python tests/support/stored_workspace.py` stores a tiny workspace of this release, which every later one must open.

The archive holds the workspace, the recipes and pictures that made it, and answers.json. Its recipes extend nothing,
since the built-in ones may change.
"""

import json
import tarfile
import tempfile
from pathlib import Path

from batch_loading import load_batch
from helpers import REPOSITORY, kfvision_json, prepared, train_here, write_shapes
from kfvision import __version__
from kfvision.data.loading.plan import PlannedSample, Region, SamplePlan, View
from kfvision.registry.check_samples import store_check_samples
from kfvision.registry.client import connect
from kfvision.registry.versions import CHAMPION, Registry
from kfvision.storage import open_store
from kfvision.tasks import load_task
from kfvision.workspace import Workspace
from release_steps import run_steps
from synthetic_boxes import write_scenes
from synthetic_keypoints import write_figures
from synthetic_rooms import write_rooms
from synthetic_videos import write_motions
from tiny_tasks import TINY_TASKS

STORED = REPOSITORY / "tests/stored"

_CLASSIFY = """\
task: classify
model: {name: test_resnet, options: {stem_width: 4, channels: [8, 8, 4, 8]}}
data: {size: 32, decoder: pillow, test_share: 0.2, val_share: 0.2}
train: {epochs: 99, max_steps: 24, batch_size: 8, precision: fp32, device: cpu}
optimizer.lr: 0.02
schedule.name: constant
validation.every_steps: 20
checkpoint.keep: 1
"""
_OTHER_DATA = {
    "detect": lambda folder: write_scenes(folder, 8),
    "keypoints": lambda folder: write_figures(folder, 8),
    "video": lambda folder: write_motions(folder, 4, count=8, side=32),
    "layout": lambda folder: write_rooms(folder, 20, 32),
}


def first_samples(dataset):
    """The labels of a batch without augmentation, and each picture as four pixels."""
    split = dataset.split("train")
    rows = split.rows(range(2))
    planned = [PlannedSample(row, SamplePlan((View(Region(0, 0, *row.sample.size), (2, 2)),), {})) for row in rows]
    images = load_batch(split, planned, "torch").images
    return [row.sample.label for row in rows], images.flatten().tolist()


def _write(home, scratch):
    (home / "classify.yaml").write_text(_CLASSIFY)
    task, workspace = load_task(str(home / "classify.yaml")), home / "workspace"
    datasets = {"classify": prepared(task, write_shapes(home / "shapes", 6), workspace)[0]}
    for name, write_data in _OTHER_DATA.items():
        other = TINY_TASKS[name].task("data.decoder=pillow", "data.encoding=compressed")
        (home / f"{name}.yaml").write_text(other.recipe.to_yaml())
        datasets[name] = prepared(other, write_data(scratch / name), workspace)[0]

    stopped = train_here(task, datasets["classify"], stop_after=20)
    finished = train_here(load_task(str(home / "classify.yaml"), ["train.attempt=1"]), datasets["classify"])
    pictures = sorted(path.relative_to(home) for path in home.glob("shapes/*/[01].png"))
    answers = {
        "datasets": {name: {"id": one.id, "first_samples": first_samples(one)} for name, one in datasets.items()},
        "stopped": {"id": stopped.job.id, "step": stopped.history.step},
        "finished": {"id": finished.job.id, "plan_sha256": finished.folder.read_result()["plan_sha256"]},
        "predictions": kfvision_json("predict", finished.folder.bundle.uri, *pictures, cwd=home)["predictions"],
    }
    answers["champion"] = _register(home, pictures)
    (home / "answers.json").write_text(json.dumps(answers, indent=1))


def _register(home, pictures):
    """The finished training, with a threshold, a reference for drift and check samples. Gives its predictions."""
    overrides = "train.attempt=1", "gate.policy=always", "decide.precision=0.2"
    task, workspace = load_task(str(home / "classify.yaml"), overrides, "shapes"), home / "workspace"
    run_steps(task, home / "shapes", workspace)
    with connect(Workspace(open_store(str(workspace)))) as client:
        registry = Registry(client, "shapes")
        store_check_samples(registry, registry.get(CHAMPION), [str(workspace)])
    words = "models:/shapes@champion", "--workspace", workspace
    kfvision_json("predict", *words, "--data", "shapes", "--output", "table.csv", cwd=home)
    return kfvision_json("predict", *words, *pictures, cwd=home)["predictions"]


def _anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as scratch:
        _write(Path(home), Path(scratch))
        (STORED / __version__).mkdir(parents=True)  # a release's own is never written again
        with tarfile.open(STORED / __version__ / "workspace.tar.xz", "w:xz") as archive:
            archive.add(home, ".", filter=_anonymous)
