"""The published recipes against the sizes of the systems that they follow."""

from random import Random

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from kfvision.data.loading.batch import assemble
from kfvision.data.prepared.samples import Sample
from kfvision.tasks import load_task
from kfvision.tasks.keypoints.skeleton import COCO_SIGMAS
from kfvision.training.auto_settings import choose
from kfvision.training.distributed import World
from kfvision.training.learner import Learner

PERSON = {
    "label": "0",
    "box": [100, 50, 400, 600],
    "joints": {name: [200, 99 + 9 * at, 2] for at, name in enumerate(COCO_SIGMAS)},
}
PHOTO = Sample({"objects": [PERSON]}, (800, 1333), (800, 1333))
ROOM = Sample({"floor": [[-1, -2], [-1, 2], [3, 2], [3, -2]], "ratio": 0.7}, (512, 1024), (512, 1024))
PUBLISHED = {
    "glore-kinetics": (Sample("0", (288, 384), (288, 384), frames=75), 33_731_952, 31.776),
    "lgt-net-mp3d": (ROOM, 136_140_579, 85.975),
    "salience-detr-coco": (PHOTO, 56_080_495, 207.7),
    "fastpose-coco": (PHOTO, 29_428_945, 5.876),
    "fastpose-coco model.squeeze_excite=true": (PHOTO, 40_577_745, 5.887),
}


def method_of(words):
    recipe, *overrides = words.split()
    task = load_task(recipe, overrides)
    return task.method([str(number) for number in range(task.nominal_classes)])


def batch_for(method, sample, plan):
    images = torch.randint(256, (len(plan.views), 3, *plan.views[0].size), dtype=torch.uint8)
    return assemble(images, [sample], [plan], torch.device("cpu"))


@pytest.mark.parametrize("words", PUBLISHED)
def test_parameters(words):
    with torch.device("meta"):
        model = method_of(words).build_model()
    assert sum(parameter.numel() for parameter in model.parameters()) == PUBLISHED[words][1]


@pytest.mark.long
@pytest.mark.parametrize("words", PUBLISHED)
def test_multiply_adds(words):
    method, (sample, _, published) = method_of(words), PUBLISHED[words]
    model, counter, passes = method.build_model().eval().requires_grad_(False), FlopCounterMode(display=False), []
    model.register_forward_hook(lambda _, inputs, __: passes.append(len(inputs[0])))
    with sdpa_kernel(SDPBackend.MATH), counter:
        method.predict(model, batch_for(method, sample, method.plan_inference(sample)))
    print(words, measured := counter.get_total_flops() / 2e9 / sum(passes))
    assert measured == pytest.approx(published, rel=0.02)


@pytest.mark.long
@pytest.mark.parametrize("words", PUBLISHED)
def test_a_step_reaches_every_parameter_that_trains(words):
    torch.manual_seed(0)
    method, sample, random = method_of(words), PUBLISHED[words][0], Random(0)
    learner = Learner(method, method.build_model(), choose(method.recipe, torch.device("cpu")), World())
    plan = method.plan_training(sample, random)
    batch, before = (
        batch_for(method, sample, method.fit_to_batch(plan, [plan], random)),
        [one.clone() for one in learner.model.parameters()],
    )
    losses = learner.step(1, [batch], learner.counts([batch]), 1e-4)
    trained = [(old, new) for old, new in zip(before, learner.model.parameters(), strict=True) if new.requires_grad]
    assert all(loss.isfinite() for loss in losses.values()) and all(new.grad.isfinite().all() for _, new in trained)
    assert any(not torch.equal(old, new) for old, new in trained)
