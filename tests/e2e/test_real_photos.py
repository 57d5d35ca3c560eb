import numpy as np
import pytest
import timm
import torch
from PIL import Image

from helpers import SHARED_DATA, curve, kfvision_json, needs_dali, options, prepared, train_here, write_files
from kfvision.inference.predictor import Predictor
from kfvision.inference.weights import write_bundle
from kfvision.launch.preflight import resolved_model
from kfvision.launch.starting_weights import pretrained_weights
from kfvision.tasks import load_task
from kfvision.workspace import Workspace

pytestmark = [pytest.mark.shared_data, pytest.mark.pretrained]

FLOWERS = SHARED_DATA / "flowers"
NEAR_TIE, MOST_NEAR_TIES = 0.01, 2  # a gap in probability, and how many of the 100 photos may differ by one


def test_our_bundle_gives_the_labels_of_timms_own_pipeline(tmp_path):
    name, paths = "resnet18.a1_in1k", sorted((SHARED_DATA / "coco-tiny").glob("*/*.jpg"))
    network = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    with torch.no_grad():
        theirs = network(torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])).softmax(1)

    task = load_task("classify-resnet", [f"model.name={name}", "data.crop_share=0.95", "data.interpolation=bicubic"])
    workspace, classes = Workspace.create(str(tmp_path)), [str(number) for number in range(1000)]
    published = workspace.weights().local_path(pretrained_weights(task, workspace).key)
    weights = task.method(classes).read_published(published)
    recipe = task.recipe.model_dump(mode="json") | {"model": resolved_model(task, workspace)}
    bundle = write_bundle(workspace.store.child("bundle"), weights, recipe, classes, np.zeros((0, 32), np.uint8), {})
    ours = list(Predictor(bundle).predict(path.read_bytes() for path in paths))

    gaps = [float(row.max() - row[int(one["label"])]) for row, one in zip(theirs, ours, strict=True)]
    largest = max(abs(one["score"] - float(row.max())) for row, one in zip(theirs, ours, strict=True))
    print(f"{np.count_nonzero(gaps)} labels differ; scores differ by at most {largest:.4f}")
    assert len(gaps) == 100 and max(gaps) < NEAR_TIE and np.count_nonzero(gaps) <= MOST_NEAR_TIES


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return tmp_path_factory.mktemp("flowers")


@pytest.mark.long
def test_classify_small_learns_the_flowers_and_does_not_do_it_twice(workspace):
    first, again = (kfvision_json("run", "classify-small", "--data", FLOWERS, "--workspace", workspace) for _ in "12")
    assert first["metrics"]["top1"] >= 0.94 and first["training"]["loader"] == "torch"
    assert sum(first["dataset"]["splits"].values()) == 1999 and len(first["dataset"]["duplicates"]) == 1
    assert (again["dataset"]["processed"], again["training"]["reused"], again["model"]["reused"]) == (0, True, True)
    assert (again["metrics"], again["model"]["version"]) == (first["metrics"], 1)


@pytest.mark.long
def test_classify_cut_down_ends_no_worse_than_its_probe(tmp_path):
    for path in (path for folder in FLOWERS.iterdir() for path in sorted(folder.glob("*.jpg"))[:80]):
        write_files(tmp_path / "data", {f"{path.parent.name}/{path.name}": path.read_bytes()})
    task = load_task("classify", ["data.size=56", "data.val_share=0.3", "train.epochs=2", "train.batch_size=16"])
    run = train_here(task, prepared(task, tmp_path / "data", tmp_path / "workspace")[0])
    probe, *later = curve(run, "val_top1").values()
    print(f"val top-1: {probe:.3f} for the probe, and then {later}")
    assert len(later) == 2 and run.folder.read_result()["val_metrics"]["top1"] == max(probe, *later) > 0.6


@needs_dali
@pytest.mark.long
def test_two_workers_learn_them_through_dali(workspace):
    words = "--workspace", workspace, "--name", "two", "--procs", 2, *options("data.loader=dali", "train.epochs=1")
    result = kfvision_json("run", "classify-small", "--data", FLOWERS, *words)
    assert (result["training"]["workers"], result["training"]["loader"]) == (2, "dali")
    assert result["metrics"]["top1"] >= 0.75  # one epoch; chance is 0.25
