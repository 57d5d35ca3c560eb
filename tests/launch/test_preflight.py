"""The preflight runs in the caller's process."""

import torch

from helpers import SMALL_NET, tiny_task
from kfvision.launch import preflight
from kfvision.launch.spec import check_early
from kfvision.workspace import Workspace


def torch_state():
    flags = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark, torch.is_grad_enabled()
    return torch.get_rng_state().tolist(), torch.get_num_threads(), torch.get_default_device(), flags


def test_it_leaves_torch_as_it_was_and_builds_on_the_cpu(tmp_path):
    task = tiny_task(SMALL_NET, "train.deterministic=true")
    with torch.device("meta"):  # as a notebook may have a GPU for its default
        before = torch_state()
        check_early(task, Workspace.create(str(tmp_path)))
        assert torch_state() == before
        with preflight.isolated_torch():
            assert torch.zeros(1).is_cpu


def test_a_workspace_checks_the_same_parts_only_once(tmp_path, monkeypatch):
    checked = []
    monkeypatch.setattr(preflight, "check_parts", lambda task: checked.append(task.recipe.optimizer.name) or {})
    workspace = Workspace.create(str(tmp_path))
    for setting in ("optimizer.name=SGD", "optimizer.name=Adam", "optimizer.name=SGD"):
        preflight.resolved_model(tiny_task(SMALL_NET, setting), workspace)
    assert checked == ["SGD", "Adam"]
