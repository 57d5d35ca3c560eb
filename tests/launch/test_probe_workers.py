"""The probe on several real workers."""

from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from helpers import prepared, tiny_task, train_here
from real_workers import Training
from small_vit import probing_keys


@pytest.mark.long
@pytest.mark.faults
def test_uneven_workers_fit_the_head_of_one_and_a_kill_among_the_features_changes_nothing(shapes, tmp_path):
    keys = *probing_keys(tmp_path), "task=faulty_classify:FaultyClassify", "train.batch_size=13", "train.max_steps=3"
    keys += "select.step=last", "optimizer.name=SGD", "checkpoint.keep=9"
    dataset, _ = prepared(tiny_task(*keys), shapes, tmp_path / "alone")
    alone, sizes = train_here(tiny_task(*keys), dataset).folder, dataset.split_sizes
    assert sizes["train"] % 2 or sizes["val"] % 2

    unbroken, _ = Training(shapes, tmp_path / "unbroken", *keys).run(procs=2)
    probe = load_file(Path(unbroken["bundle"]).with_name("checkpoints") / "step-000000000.safetensors")
    expected = load_file(alone.checkpoints.local_path("step-000000000.safetensors"))
    torch.testing.assert_close(probe, expected, atol=1e-2, rtol=0)
    assert expected["raw/head.weight"].abs().max() > 0.5

    killed, said = Training(shapes, tmp_path / "killed", *keys, KILL_ONCE=str(tmp_path / "once")).run(procs=2)
    assert "Worker 1 was killed by SIGKILL" in said and killed["probe"]["reused"] == 3 * 12
    assert killed["weights_sha256"] == unbroken["weights_sha256"]
    for name in ("unbroken", "killed"):
        files = tmp_path.glob(f"{name}/ws/features/*/*.parquet")
        stored = [key for file in files for key in pq.read_table(file)["key"].to_pylist()]
        assert len(stored) == len(set(stored)) == sizes["train"] + sizes["val"]
