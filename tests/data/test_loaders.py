import io

import numpy as np
import pytest
import torch
from PIL import Image

from batch_loading import load_all, load_batch, stored_files
from helpers import DALI, SHARED_DATA, needs_dali, prepared, texture, tiny_task
from kfvision.data.loading.plan import PlannedSample, Region, SamplePlan, TrainingOrder, View, Warp, plan_step

# In grey levels out of 255. The loaders weigh the pixels at a crop's rim differently, so the largest is taken inside.
MEAN_TOLERANCE, INNER_TOLERANCE = 0.5, 2


@pytest.fixture(scope="module", params=["compressed", "raw"])
def dataset(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("textures")
    for number in range(24):
        (folder / f"data/{number % 3}").mkdir(parents=True, exist_ok=True)
        size = (40, 30) if number == 0 else (120 + 7 * number, 250 - 5 * number)
        texture(number, *size).save(folder / f"data/{number % 3}/{number}.png")
    return prepared(tiny_task("data.size=140", f"data.encoding={request.param}"), folder / "data", folder / "ws")[0]


def plans_of_classification(dataset, side):
    split = dataset.split("train")
    task = tiny_task(f"data.size={side}", "data.crop_share=0.875", "augment.min_area=0.08", "augment.flip=true")
    method, order = task.method(dataset.classes), TrainingOrder(len(split), 8, seed=0)
    plans = [plan_step(split, order, step, range(8), method.plan_training) for step in range(1, len(split) // 8 + 4)]
    return split, [*plans, [PlannedSample(row, method.plan_inference(row.sample)) for row in split.rows(range(11))]]


def with_pillow(split, row, view):
    top, left, height, width = view.crop
    image = Image.open(io.BytesIO(stored_files(split, [row])[0])).crop((left, top, left + width, top + height))
    pixels = np.array(image.resize(view.resize[::-1], Image.Resampling.BILINEAR))
    top, left, height, width = view.window or (0, 0, *view.resize)
    pixels = pixels[top : top + height, left : left + width]
    return torch.from_numpy((pixels[:, ::-1] if view.flip else pixels).copy()).permute(2, 0, 1)


def assert_same_pixels(ours, theirs):
    assert ours.dtype == theirs.dtype == torch.uint8 and ours.shape == theirs.shape
    gap = (ours.cpu().int() - theirs.int()).abs()
    assert gap.float().mean() <= MEAN_TOLERANCE
    assert gap[..., 2:-2, 2:-2].max() <= INNER_TOLERANCE


def assert_loaders_agree(split, plans):
    by_dali, by_torch = (load_all(split, plans, name, processes=2) for name in ("dali", "torch"))
    for planned, ours, theirs in zip(plans, by_dali, by_torch, strict=True):
        assert ours.row_numbers == theirs.row_numbers == [row.number for row, _ in planned]
        torch.testing.assert_close(ours.micro_batches[0].targets, theirs.micro_batches[0].targets)
        for one, other in zip(ours.micro_batches[0].images, theirs.micro_batches[0].images, strict=True):
            assert_same_pixels(one, other)


@needs_dali
def test_the_loaders_agree_on_samples_labels_and_pixels(dataset):
    assert_loaders_agree(*plans_of_classification(dataset, 64))


@pytest.mark.shared_data
@needs_dali
def test_the_loaders_agree_on_real_photos(tmp_path):
    for name, folder in (("a", "train2017"), ("b", "val2017")):
        (tmp_path / "data").mkdir(exist_ok=True)
        (tmp_path / "data" / name).symlink_to(SHARED_DATA / "coco-tiny" / folder)
    dataset, _ = prepared(tiny_task("data.size=176", "data.crop_share=0.875"), tmp_path / "data", tmp_path / "ws")
    assert_loaders_agree(*plans_of_classification(dataset, 176))


@pytest.mark.parametrize("loader", ["torch", DALI])
def test_a_loader_cuts_what_pillow_cuts_and_labels_it_by_its_folder(dataset, loader):
    split, plans = plans_of_classification(dataset, 64)
    for planned, ((batch,), *_) in zip(plans, load_all(split, plans, loader), strict=True):
        for (row, plan), image in zip(planned, batch.images, strict=True):
            assert_same_pixels(image, with_pillow(split, row, plan.views[0]))
        if batch.targets:
            assert batch.targets["class"].tolist() == [int(row.sample.label) for row, _ in planned]


@pytest.mark.parametrize("loader", ["torch", DALI])
def test_views_may_differ_in_size_and_number_and_targets_in_length(dataset, loader):
    split = dataset.split("train")
    wide, tall = View(Region(2, 3, 20, 30), (24, 40)), View(Region(0, 1, 28, 14), (56, 28), Region(4, 2, 48, 20), True)
    plans = [SamplePlan((wide, tall), {"boxes": np.ones((2, 4))}), SamplePlan((tall,), {"boxes": np.ones((0, 4))})]
    rows = split.rows([3, 1])
    batch = load_batch(split, [*map(PlannedSample, rows, plans)], loader)
    assert batch.images.shape == (3, 3, 48, 40) and batch.targets["boxes"].shape == (2, 4)
    for image, row, view in zip(batch.images, [rows[0], *rows], [wide, tall, tall], strict=True):
        height, width = view.size
        assert_same_pixels(image[:, :height, :width], with_pillow(split, row, view))
        assert not image[:, height:].any() and not image[:, :, width:].any()


@pytest.mark.gpu
@pytest.mark.parametrize("loader", ["torch", DALI])
def test_batches_arrive_on_the_gpu_as_bytes(dataset, loader):
    split, plans = plans_of_classification(dataset, 64)
    on_gpu = load_all(split, plans, loader, processes=2, device=torch.device("cuda", 0))
    for ((ours,), *_), ((theirs,), *_) in zip(on_gpu, load_all(split, plans), strict=True):
        assert ours.images.is_cuda and ours.images.dtype == torch.uint8
        assert (
            ours.images.cpu().float() - theirs.images.float()
        ).abs().mean() < 3  # nvJPEG upsamples colour its own way


@pytest.mark.parametrize("loader", ["torch", DALI])
def test_batches_may_grow_be_empty_and_begin_to_warp_while_others_are_under_way(dataset, loader):
    split, plain = dataset.split("train"), View(Region(2, 3, 20, 24), (20, 24))
    moved = plain._replace(warp=Warp(((1, 0, 4), (0, 1, 2)), (10, 12)))
    views = [(plain,), (plain,) * 3, (), (moved,), (plain,) * 9, (plain,)]
    plans = [[PlannedSample(row, SamplePlan(own, {}))] for row, own in zip(split.rows(range(6)), views, strict=True)]
    for ((row, plan),), ((batch,), *_) in zip(plans, load_all(split, plans, loader), strict=True):
        for view, image in zip(plan.views, batch.images, strict=True):
            whole = with_pillow(split, row, plain)
            assert_same_pixels(image, whole[:, 2:12, 4:16] if view.warp else whole)


@needs_dali
def test_dalis_threads_go_by_pixels_and_not_by_samples(dataset, monkeypatch):
    from kfvision.data.loading import dali_loader

    split, threads, pipeline = dataset.split("train"), [], dali_loader.Pipeline
    monkeypatch.setattr(
        dali_loader, "Pipeline", lambda *given, **more: threads.append(given[1]) or pipeline(*given, **more)
    )
    for count in (2, 400):  # one sample, as a video is
        load_batch(
            split,
            [PlannedSample(*split.rows([3]), SamplePlan((View(Region(0, 0, 8, 8), (8, 8)),) * count, {}))],
            "dali",
        )
    assert threads == [1, 2]
