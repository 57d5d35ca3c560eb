"""The keys with which the published recipes follow their runs, and what a release's model does without them."""

import json
import tarfile
from random import Random

import numpy as np
import pytest
import torch

from kfvision.api import load_model
from kfvision.data.loading.batch import assemble
from kfvision.data.loading.torch_loader import cut_view
from kfvision.data.prepared.samples import Sample
from kfvision.tasks import load_task
from stored_workspace import STORED
from tiny_tasks import TINY_TASKS


def test_a_keypoint_bundle_of_the_first_release_predicts_as_it_did(tmp_path):
    """That release wrote the bundle, from `fastpose-coco` with a tiny trunk, and gave the answers."""
    with tarfile.open(STORED / "0.1.0/keypoints-bundle.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    stored = json.loads((tmp_path / "answers.json").read_text())
    with load_model(tmp_path / "bundle") as model:
        (answer,) = model.predict([tmp_path / "photo.png"], boxes=[stored["boxes"]])
    now, then = ([list(one["joints"].values()) for one in side["persons"]] for side in (answer, stored))
    assert np.array(now) == pytest.approx(np.array(then), abs=0.011)


def test_in_the_published_recipe_a_joint_lies_on_the_pixel_that_it_names_also_in_a_mirror():
    method = load_task("fastpose-coco", ["data.joints=[nose]", "data.flip_pairs=[]"]).method(["a"])
    pixels, mirrored = np.zeros((60, 60, 3), np.uint8), set()
    pixels[27, 33] = 255
    person = {"label": "a", "box": [10, 10, 50, 50], "joints": {"nose": [33, 27, 2]}}
    for seed in range(8):
        plan = method.plan_training(Sample({"objects": [person]}, (60, 60), (60, 60)), Random(seed))
        mark = cut_view(pixels, plan.views[0], "bilinear")[..., 0].astype(float)
        centre = [np.average(np.arange(len(sums)) + 0.5, weights=sums) for sums in (mark.sum(0), mark.sum(1))]
        assert centre == pytest.approx(plan.targets["points"][0, 0], abs=0.25)  # half a pixel is about 2 here
        mirrored.add(np.linalg.det(np.array(plan.views[0].warp.to_input)[:, :2]) < 0)
    assert mirrored == {False, True}


def detector(*overrides):
    method = (
        TINY_TASKS["detect"]
        .task("augment.crop=0", "augment.min_scale=1", "loss.denoising=12", *overrides)
        .method(["a"])
    )
    torch.manual_seed(0)
    return method, method.build_model().eval()  # so that BatchNorm joins no images


def losses_of(method, model, images, slots):
    """Of some slots of a batch. Each image is its size and its number of boxes."""
    samples, plans, pixels = [], [], []
    for size, count in images:
        boxes = [{"label": "a", "box": [9 * at, 5, 9 * at + 30, 40 + at]} for at in range(count)]
        samples.append(Sample({"objects": boxes}, size, size))
        plans.append(method.plan_training(samples[-1], Random(0)))
        pixels.append(torch.randint(256, (3, 160, 160), generator=torch.Generator().manual_seed(count)).byte())
    fitted = [method.fit_to_batch(plans[slot], plans, Random(images[slot][1])) for slot in slots]
    batch = assemble(torch.stack(pixels)[slots], [samples[slot] for slot in slots], fitted, torch.device("cpu"))
    with torch.no_grad():
        return {name: float(total) for name, total in method.losses(model, batch).items()}


def test_a_pool_trains_as_if_it_were_the_whole_batch_however_workers_divide_it():
    """Both pools pad to 160 by 160. The second keeps more tokens, and has fewer groups of noisy queries."""
    pools = [((96, 132), 1), ((130, 96), 2)], [((96, 160), 5), ((160, 96), 0)]
    pooled, plain, batch = detector("data.pool_size=2"), detector(), [*pools[0], *pools[1]]
    alone = [losses_of(*plain, pool, [0, 1]) for pool in pools]
    expected = {name: alone[0][name] + alone[1][name] for name in alone[0]}
    for workers in ([[0, 1, 2, 3]], [[0], [1, 2], [3]]):
        shares = [losses_of(*pooled, batch, slots) for slots in workers]
        assert {name: sum(one[name] for one in shares) for name in expected} == pytest.approx(expected, rel=1e-5)
    unpooled = losses_of(*plain, batch, [0, 1, 2, 3])
    assert all(unpooled[name] != pytest.approx(expected[name], rel=1e-4) for name in ("class", "denoising_l1"))
