from random import Random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import ks_2samp
from torchvision.transforms import RandomResizedCrop

from kfvision.data.loading.plan import TrainingOrder, evaluation_batches
from kfvision.tasks.classify.method import centre_view, random_view
from kfvision.tasks.classify.task import Augment

seeded = settings(derandomize=True, database=None, deadline=None)


@seeded
@given(st.integers(1, 60), st.integers(4, 20), st.integers(1, 4), st.integers(0, 2**32 - 1))
def test_each_epoch_has_each_sample_once_on_any_number_of_workers(samples, batch_size, world_size, seed):
    order, last_step = TrainingOrder(samples, batch_size, seed), -(-3 * samples // batch_size)

    def stream(size):
        steps = range(1, last_step + 1)
        return [n for step in steps for rank in range(size) for n in order.row_numbers(step, order.slots(rank, size))]

    numbers = stream(world_size)
    assert numbers == stream(1) and 3 * samples <= len(numbers) < 3 * samples + batch_size
    for epoch in range(3):
        assert sorted(numbers[epoch * samples : (epoch + 1) * samples]) == list(range(samples))
    assert all(order.slots(rank, world_size) for rank in range(world_size))


def test_epochs_and_seeds_shuffle_differently():
    orders = {tuple(TrainingOrder(30, 30, seed).row_numbers(step, range(30))) for seed in (0, 1) for step in (1, 2)}
    assert len(orders) == 4


@seeded
@given(st.integers(0, 50), st.integers(1, 9), st.integers(1, 5))
def test_evaluation_takes_each_sample_once(samples, batch_size, world_size):
    batches = [
        batch for rank in range(world_size) for batch in evaluation_batches(samples, batch_size, rank, world_size)
    ]
    assert sorted(number for batch in batches for number in batch) == list(range(samples))
    assert all(0 < len(batch) <= batch_size for batch in batches)


@seeded
@given(st.integers(1, 5000), st.integers(1, 5000), st.integers(0, 999), st.floats(0.01, 1))
def test_views_lie_inside_the_image(height, width, seed, min_area):
    drawn = random_view((height, width), 32, Augment(min_area=min_area), Random(seed))
    for view in (drawn, centre_view((height, width), 32, 36)):
        assert view.size == (32, 32)
        for region, size in ((view.crop, (height, width)), (view.window or (0, 0, 32, 32), view.resize)):
            top, left, region_height, region_width = region
            assert 0 <= top < top + region_height <= size[0] and 0 <= left < left + region_width <= size[1]


@pytest.mark.parametrize("size", [(200, 300), (400, 60)])
def test_crops_are_distributed_as_torchvisions(size):
    torch.manual_seed(0)
    theirs = [RandomResizedCrop.get_params(torch.empty(3, *size), (0.08, 1), (3 / 4, 4 / 3)) for _ in range(3000)]
    views = [random_view(size, 32, Augment(), Random(seed)) for seed in range(3000)]
    for field in range(4):
        assert ks_2samp([view.crop[field] for view in views], [crop[field] for crop in theirs]).pvalue > 0.001
    assert sum(view.flip for view in views) == pytest.approx(1500, abs=100)
