import resource
import stat
import threading
from unittest.mock import patch

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from batch_loading import step_inputs
from helpers import SMALL_NET, curve, manifest, prepared, start_run, tiny_task, train_here
from kfvision.errors import InputError, KfvisionError
from kfvision.storage import open_store
from kfvision.training import checkpoints
from kfvision.training.checkpoint_files import key_of, read_checkpoint, saved_steps, under
from kfvision.training.loop import train
from kfvision.training.metrics import CurveWriter, read_curves
from kfvision.training.outcome import write_outcome
from kfvision.training.validation import Validation


def small(*overrides):
    return tiny_task(SMALL_NET, *overrides)


def sha256_of(run):
    return run.folder.read_result()["weights_sha256"]


def run_with_val(task, dataset, script, stop_after=None):
    """The validation after step n scores script[n - 1]: top-1 and top-5, then those of the EMA."""
    run = start_run(task, dataset)

    def scripted(_):
        values = iter(script[run.history.step - 1])
        return {kind: {"top1": next(values), "top5": next(values)} for kind in run.learner.models}

    with patch.object(Validation, "run", staticmethod(scripted)):
        if train(run, lambda: run.history.step == stop_after):
            run.folder.write_result(write_outcome(run))
    return run


@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        (["checkpoint.every_steps=4"], [4, 8, 12, 15]),
        (["checkpoint.every_steps=null", "checkpoint.every_epochs=1"], [5, 10, 15]),
        (["checkpoint.every_steps=4", "checkpoint.keep=2"], [12, 15]),
    ],
)
def test_checkpoints_by_steps_and_epochs(new_dataset, overrides, steps):
    run = train_here(small("validation.every_epochs=null", "checkpoint.keep=99", *overrides), new_dataset())
    assert saved_steps(run.folder.checkpoints) == steps


def test_checkpoints_by_minutes(new_dataset, monkeypatch):
    task = small("validation.every_epochs=null", "checkpoint.keep=99", "checkpoint.every_minutes=5")
    monkeypatch.setattr(checkpoints, "time", type("Clock", (), {"monotonic": lambda: 0}))
    run = start_run(task, new_dataset())
    checkpoints.time.monotonic = lambda: 60 * run.history.step  # a step takes a minute
    train(run, lambda: bool(run.checkpoints.wait()))
    assert saved_steps(run.folder.checkpoints) == [6, 12, 15]  # due after 5 minutes, at the end of that step


def test_the_loop_goes_on_during_a_save_which_holds_the_state_of_its_own_step(new_dataset, monkeypatch):
    task, gate, write = (
        small("checkpoint.every_steps=3", "validation.every_epochs=null"),
        threading.Event(),
        checkpoints.write_checkpoint,
    )
    monkeypatch.setattr(checkpoints, "write_checkpoint", lambda *arguments: gate.wait(30) and write(*arguments))
    run = start_run(task, new_dataset())
    train(run, lambda: run.history.step == 5 and not saved_steps(run.folder.checkpoints) and not gate.set())
    assert saved_steps(run.folder.checkpoints) == [3, 5]
    tensors, record = read_checkpoint(run.folder.checkpoints, key_of(3))
    at_three = train_here(task, new_dataset(), stop_after=3).learner.model.state_dict()
    torch.testing.assert_close(under("raw/", tensors), dict(at_three), atol=0, rtol=0)
    assert record["classes"] == ["blue", "green", "red"] and record["history"]["step"] == 3
    modes = {
        stat.S_IMODE(run.folder.store.local_path(key).stat().st_mode)
        for key in ("job.json", f"checkpoints/{key_of(3)}")
    }
    assert len(modes) == 1


def test_the_best_by_each_metric_is_kept_across_a_resume_and_the_ema_can_be_it(new_dataset):
    overrides = "validation.every_steps=1", "train.max_steps=7", "ema.decay=0.5", "checkpoint.keep=1"
    task, dataset = small(*overrides, "checkpoint.best_by=[top5, -top5]", "select.step=best"), new_dataset()
    script = [
        (0.1, 0.5, 0.1, 0.5),
        (0.5, 0.5, 0.9, 0.5),
        (0.8, 0.7, 0.2, 0.5),
        (0.2, 0.5, 0.2, 0.1),
        *[(0.9, 0.5, 0.3, 0.5)] * 3,
    ]
    at_two = run_with_val(task, new_dataset(), script, stop_after=2).learner.models["ema"].state_dict()
    run_with_val(task, dataset, script, stop_after=3)
    run = run_with_val(task, dataset, script)
    result = run.folder.read_result()
    assert saved_steps(run.folder.checkpoints) == [2, 3, 4, 7]
    assert (result["selected"], result["val_metrics"]["top1"]) == ({"step": 2, "weights": "ema"}, 0.9)
    torch.testing.assert_close(
        load_file(run.folder.bundle.local_path("weights.safetensors")), dict(at_two), atol=0, rtol=0
    )


@pytest.mark.parametrize(("min_gain", "stops_at", "best"), [(0, 6, 4), (0.06, 4, 4)])
def test_early_stopping_at_hand_worked_points(new_dataset, min_gain, stops_at, best):
    task = small("validation.every_steps=1", "early_stop.patience=2", f"early_stop.min_gain={min_gain}")
    script, dataset = [(top1, 1) for top1 in (0.3, 0.5, 0.4, 0.55, 0.55, 0.5, 0.9)], new_dataset()
    run_with_val(task, dataset, script, stop_after=3)
    result = run_with_val(task, dataset, script).folder.read_result()
    assert (result["steps"], result["stopped_early"], result["selected"]["step"]) == (stops_at, True, best)


def test_nothing_is_selected_without_a_val_split(shapes, tmp_path):

    dataset, _ = prepared(small("data.val_share=0"), shapes, tmp_path)
    with pytest.raises(InputError, match=r"early_stop\.patience chooses by the val split, which is empty"):
        start_run(small("early_stop.patience=1"), dataset)
    assert train_here(small("ema.decay=0.5"), dataset).folder.read_result()["selected"]["weights"] == "ema"


def test_a_new_training_goes_on_from_the_best_or_the_last_of_another(new_dataset):
    overrides, dataset = (
        ("schedule.name=constant", "schedule.warmup_epochs=0", "validation.every_steps=1"),
        new_dataset(),
    )
    first = run_with_val(small(*overrides, "train.max_steps=4"), dataset, [(0.1, 1), (0.9, 1), (0.2, 1), (0.2, 1)])
    straight = sha256_of(train_here(small(*overrides), new_dataset()))
    file = first.folder.checkpoints.uri_of(key_of(4))
    for reference, step in ((f"{first.job.id}@best", 2), (f"{first.job.id}@last", 4), (file, 4)):
        run = start_run(small(*overrides, f"train.resume_from={reference}"), dataset)
        assert run.resumed_from_step == step
    for which in ("best", "last"):
        assert (
            sha256_of(train_here(small(*overrides, f"train.resume_from={first.job.id}@{which}"), dataset)) == straight
        )
    assert start_run(small(*overrides, "train.max_steps=4", "train.resume_from=best"), dataset).resumed_from_step == 2

    for override, expected in (
        ("train.batch_size=8", "batch_size 16"),
        ("train.max_steps=3", "ends at 3"),
        ("optimizer.name=SGD", "checkpoint of AdamW"),
        ("model.options.norm=group", "another model"),
        ("train.resume_from=best", "no whole checkpoint"),
    ):
        with pytest.raises(InputError, match=expected):
            start_run(small(f"train.resume_from={file}", override), dataset)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[: len(content) // 2],
        lambda content: b"",
        lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
        lambda content: content.replace(b'\\"step\\": 7', b'\\"step\\": 8'),
    ],
    ids=["cut", "empty", "a bit of a tensor", "its record"],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(new_dataset, damage):
    task, dataset = small("checkpoint.every_steps=2"), new_dataset()
    store = train_here(task, dataset, stop_after=7).folder.checkpoints
    store.write(key_of(7), damage(store.read(key_of(7))))
    resumed = train_here(task, dataset)
    assert resumed.resumed_from_step == 6 and sha256_of(resumed) == sha256_of(train_here(task, new_dataset()))


def test_a_full_disk_stops_the_run_and_leaves_the_last_checkpoint_whole(new_dataset):
    task, dataset = small("checkpoint.every_steps=2", "checkpoint.keep=1"), new_dataset()
    size = train_here(task, dataset, stop_after=3).folder.checkpoints.entry(key_of(3)).size
    run, limits = start_run(task, dataset), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size // 2, limits[1]))
    try:
        with pytest.raises(KfvisionError, match=r"step-000000004\.safetensors cannot be written: File too large"):
            train(run, lambda: False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [entry.key for entry in run.folder.checkpoints.walk()] == [key_of(3)]
    assert start_run(task, dataset).resumed_from_step == 3


def test_a_disk_that_fills_up_at_the_flush_does_too(new_dataset, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    task, dataset = small("checkpoint.keep=1"), new_dataset()
    train_here(task, dataset, stop_after=3)
    run = start_run(task, dataset)
    with monkeypatch.context() as patch, pytest.raises(KfvisionError, match="No space left"):
        patch.setattr("os.fsync", full_disk)
        train(run, lambda: False)
    assert start_run(task, dataset).resumed_from_step == 3 and len(list(run.folder.checkpoints.walk())) == 1


def test_a_non_finite_loss_names_its_step_and_samples_and_is_never_saved(new_dataset):
    dataset = new_dataset()
    run = start_run(small("checkpoint.every_steps=4", "validation.every_epochs=null"), dataset)
    run.learner.model.register_forward_hook(lambda *call: call[2] * torch.inf if run.history.step == 5 else None)
    ((_, numbers),) = step_inputs(run, [6])
    paths = [[row["path"] for row in manifest(dataset) if row["split"] == "train"][number] for number in numbers]
    with pytest.raises(KfvisionError, match=f"not finite at step 6, on 16 samples such as {paths[0]}, {paths[1]}"):
        train(run, lambda: False)
    assert run.folder.store.read("non-finite-samples.txt").decode().split() == paths
    assert saved_steps(run.folder.checkpoints) == [4] and curve(run, "loss").keys() == {4}


def test_weights_that_a_finite_loss_ruined_are_never_saved(new_dataset):
    run = start_run(small("checkpoint.every_steps=1"), new_dataset())
    run.learner.model.head.bias.register_hook(lambda gradient: gradient * torch.nan if run.history.step == 2 else None)
    with pytest.raises(KfvisionError, match="not finite at step 4"):
        train(run, lambda: False)
    assert saved_steps(run.folder.checkpoints) == [1, 2]
    with safe_open(run.folder.checkpoints.local_path(key_of(2)), "pt") as file:
        assert file.get_tensor("raw/head.bias").isfinite().all()


def test_curves_span_files_and_drop_what_a_lost_attempt_wrote(tmp_path):
    store = open_store(str(tmp_path))
    writer = CurveWriter(store, 0)
    for step in range(100, 3600, 100):
        writer.add(step, {"loss": 1})
        if step % 700 == 0:
            writer.flush()
    assert len(writer._points) <= 10
    writer = CurveWriter(store, 1200)
    writer.add(1200, {"val": 3})
    writer.add(1300, {"loss": 2})
    writer.flush()
    expected = [*({"step": step, "loss": 1} for step in range(100, 1200, 100)), {"step": 1200, "loss": 1, "val": 3}]
    assert list(read_curves(store)) == [*expected, {"step": 1300, "loss": 2}]


def test_a_model_with_an_infinite_mask_is_saved_and_averaged(new_dataset):
    task, dataset = small("model.options.mask=true", "ema.decay=0.9", "select.weights=ema"), new_dataset()
    train_here(task, dataset, stop_after=3)
    run = train_here(task, dataset)
    mask = load_file(run.folder.bundle.local_path("weights.safetensors"))["mask"]
    assert run.resumed_from_step == 3 and mask.equal(torch.full((4, 4), -torch.inf).triu(1))


def test_resume_from_passes_over_a_damaged_checkpoint_and_follows_a_files_content(new_dataset):
    dataset = new_dataset()
    first = train_here(small("checkpoint.every_steps=1", "checkpoint.keep=3"), dataset, stop_after=4)
    file = first.folder.checkpoints.local_path("chosen.safetensors")
    for step in (2, 3):
        file.write_bytes(first.folder.checkpoints.read(key_of(step)))
        assert start_run(small(f"train.resume_from={file}"), dataset).resumed_from_step == step
    file.unlink()
    assert start_run(small(f"train.resume_from={file}"), dataset).resumed_from_step == 3

    whole = first.folder.checkpoints.read(key_of(4))
    first.folder.checkpoints.write(key_of(4), whole[:-1] + bytes([whole[-1] ^ 1]))
    assert start_run(small(f"train.resume_from={first.job.id}@last"), dataset).resumed_from_step == 3
