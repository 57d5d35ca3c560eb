"""Workers that run out of memory take fewer samples at a time."""

import pytest
import torch

from kfvision.recipe.schema import TrainSection
from kfvision.training.auto_settings import count_micro_batches, val_batch_size
from kfvision.training.out_of_memory import is_out_of_memory
from real_workers import Training

SHORT = "train.max_steps=8", "checkpoint.every_steps=4", "faults.restarts=0"


@pytest.mark.parametrize(
    ("words", "is_memory"),
    [
        ("Critical error in pipeline:\nError in MIXED operator\nCan't allocate 268435456 bytes on device 0.", True),
        ("CUDA allocation failed", True),
        ("CUDA error: out of memory", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("CUDA error: an illegal memory access was encountered", False),
        ("Critical error in pipeline:\nUnrecognized image format.", False),
    ],
)
def test_each_librarys_words_for_it_are_known(words, is_memory):
    wrapped = ValueError("the loader failed")
    wrapped.__cause__ = RuntimeError(words)
    assert is_out_of_memory(RuntimeError(words)) == is_out_of_memory(wrapped) == is_memory


def test_torchs_own_error_on_a_cpu_is_known():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(caught.value)


def test_a_limit_holds_on_any_number_of_workers_and_leaves_no_micro_batch_empty():
    train = TrainSection(batch_size=16, accumulate=2)
    assert [count_micro_batches(train, workers, {"step": 3}) for workers in (1, 2, 3, 8)] == [6, 3, 2, 2]
    assert count_micro_batches(train, 3, {"step": 1}) == 5  # the shares are 5, 5 and 6
    assert [val_batch_size(train, 1, limits) for limits in ({}, {"step": 4}, {"validation": 2})] == [8, 4, 2]


@pytest.mark.faults
def test_when_one_worker_runs_out_all_train_as_with_more_micro_batches_and_resume_so(shapes, tmp_path):
    settings = *SHORT, "model.options.room=3"
    by_hand, _ = Training(shapes, tmp_path / "by hand", *settings, "train.accumulate=4").run(2)
    stop = {"in": "step", "at": 12, "do": "SIGTERM"}  # in the third step, which only the last attempt reaches
    _, said = Training(shapes, tmp_path / "ours", *settings).run(2, stop, status=143)
    assert "Worker 1 ran out of memory in a step, with 8 samples at a time. Restarting" in said
    assert "with 4 samples at a time. Restarting the workers with at most 2." in said

    resumed, said = Training(shapes, tmp_path / "ours", *settings, AMPLE_MEMORY="1").run(2)
    assert "in 4 micro-batches" in said and "BatchNorm's statistics then come from at most 2 of" in said
    assert (resumed["pieces"], resumed["restarts"], resumed["resumed_from_step"]) == (4, 0, 3)
    assert resumed["weights_sha256"] == by_hand["weights_sha256"]
    assert [path.name for path in tmp_path.glob("ours/ws/trainings/*")] == [resumed["id"]]


@pytest.mark.faults
@pytest.mark.long
def test_in_a_validation_only_its_own_batches_shrink(shapes, tmp_path):
    settings = *SHORT, "model.options.val_room=8"
    ample, _ = Training(shapes, tmp_path / "ample", *settings, AMPLE_MEMORY="1").run()
    tight, said = Training(shapes, tmp_path / "tight", *settings).run()
    assert "in a validation, with 16 samples" in said and (tight["pieces"], tight["val_batch_size"]) == (1, 8)
    assert tight["resumed_from_step"] > 0 and tight["val_metrics"] == pytest.approx(ample["val_metrics"])
    assert (tight["id"], tight["weights_sha256"]) == (ample["id"], ample["weights_sha256"])


@pytest.mark.faults
def test_with_one_sample_it_gives_up_and_keeps_no_limit(shapes, tmp_path):
    training = Training(shapes, tmp_path, *SHORT, "model.options.room=0", "train.batch_size=2")
    _, said = training.run(status=1)
    assert "error: Worker 0 ran out of memory in a step, with 1 sample at a time" in said and "Lower data.size" in said
    assert said.count("Restarting") == 1 and not list(training.workspace.glob("trainings/*/limits.json"))


@pytest.mark.faults
def test_after_a_checkpoint_the_micro_batches_stay_and_the_run_stops(shapes, tmp_path):
    _, said = Training(shapes, tmp_path, *SHORT).run(fault={"in": "step", "at": 6, "do": "allocate"}, status=1)
    assert "Raise train.accumulate" in said and "train.resume_from=" in said and "Restarting" not in said
