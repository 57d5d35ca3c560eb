import hashlib
import itertools

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from kfvision.errors import InputError, KfvisionError
from kfvision.training.optimization import Schedule
from kfvision.training.starting_point import find_starting_point
from kfvision.workspace import Workspace
from support import DALI, manifest, prepared, start_run, tiny_task, train_here


@pytest.fixture
def new_dataset(shapes, tmp_path):
    numbers = itertools.count()
    return lambda: prepared(tiny_task(), shapes, tmp_path / f"ws{next(numbers)}")[0]


def hashes(run):
    result = run.folder.read_result()
    return result["weights_sha256"], result["plan_sha256"]


def test_the_loop_learns_what_a_plain_one_does(new_dataset):
    task = tiny_task("optimizer.name=SGD", "optimizer.lr=0.01", "schedule.warmup_epochs=0", "train.max_steps=4")
    dataset = new_dataset()
    unused = start_run(task, dataset)
    network = timm.create_model("test_resnet", num_classes=3)
    network.load_state_dict(unused.learner.model.network.state_dict())
    optimizer = torch.optim.SGD(network.parameters(), 0.01, momentum=0.9, weight_decay=0.05)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
    keys, plan_hash = [row["key"] for row in manifest(dataset) if row["split"] == "train"], hashlib.sha256().digest()
    for batch, numbers in unused.batches(range(1, 5)):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network((batch.images / 255 - 0.5) / 0.5), batch.targets["class"]).backward()
        optimizer.step()
        scheduler.step()
        plan_hash = hashlib.sha256(plan_hash + b"".join(keys[number] for number in numbers)).digest()

    run = train_here(task, dataset)
    torch.testing.assert_close(run.learner.model.network.state_dict(), network.state_dict(), atol=1e-4, rtol=1e-3)
    assert hashes(run)[1] == plan_hash.hex()


@pytest.mark.parametrize(("optimizer", "loader"), [("AdamW", "torch"), pytest.param("SGD", "dali", marks=DALI.marks)])
def test_a_resumed_run_ends_with_the_same_bits(new_dataset, optimizer, loader):
    task, dataset = tiny_task(f"optimizer.name={optimizer}", f"data.loader={loader}"), new_dataset()
    for step in (2, 5, 11):
        assert train_here(task, dataset, stop_after=step).folder.read_result() is None
    resumed, unbroken = train_here(task, dataset), train_here(task, new_dataset())
    assert resumed.resumed_from_step == 11 and hashes(resumed) == hashes(unbroken)


def test_a_damaged_checkpoint_falls_back_to_the_one_before(new_dataset):
    task, dataset = tiny_task("checkpoint.every_steps=2"), new_dataset()
    checkpoints = train_here(task, dataset, stop_after=7).folder.checkpoints
    assert {entry.key.partition(".")[0] for entry in checkpoints.walk()} == {"step-000000006", "step-000000007"}
    checkpoints.write("step-000000007.safetensors", checkpoints.read("step-000000007.safetensors")[:9999])
    resumed = train_here(task, dataset)
    assert resumed.resumed_from_step == 6 and hashes(resumed) == hashes(train_here(task, new_dataset()))


def test_a_failed_save_leaves_the_last_checkpoint_whole(new_dataset, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    task, dataset = tiny_task(), new_dataset()
    train_here(task, dataset, stop_after=3)
    run = start_run(task, dataset)
    run.journal.history.step = 4
    with monkeypatch.context() as patch, pytest.raises(KfvisionError, match="No space left"):
        patch.setattr("os.fsync", full_disk)
        run.save_checkpoint()
    assert start_run(task, dataset).resumed_from_step == 3 and len(list(run.folder.checkpoints.walk())) == 2


def test_weights_that_diverge_are_never_saved(new_dataset, tmp_path):
    with pytest.raises(KfvisionError, match=r"not finite.*optimizer\.lr"):
        train_here(tiny_task("optimizer.name=SGD", "optimizer.lr=1e12", "checkpoint.every_steps=1"), new_dataset())
    for path in tmp_path.rglob("*.safetensors"):
        assert all(tensor.isfinite().all() for tensor in load_file(path).values())


def test_each_epoch_validates_on_the_whole_split(new_dataset):
    dataset = new_dataset()
    curves = train_here(tiny_task("train.batch_size=7"), dataset).journal.history.curves
    assert dataset.split_sizes["val"] % 7
    assert [point["val_samples"] for point in curves if "val_top1" in point] == [dataset.split_sizes["val"]] * 3


def test_the_schedule_at_hand_worked_points():
    assert [Schedule("cosine", 2.0, 4, 12).lr(step) for step in (1, 4, 5, 9)] == pytest.approx([0.5, 2, 2, 1])
    assert [Schedule("constant", 2.0, 100, 4).lr(step) for step in (1, 2, 3, 4)] == [1, 2, 2, 2]


@pytest.mark.parametrize(("name", "parameters"), [("resnet50", 25_557_032), ("resnet50-vd", 25_576_264)])
def test_published_parameter_counts(name, parameters):
    model = tiny_task(f"model.name={name}").method([str(number) for number in range(1000)]).build_model()
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters


@pytest.mark.parametrize("name", ["resnet50-vd", "test_vit", "test_convnext", "test_efficientnet"])
def test_other_timm_families_train_at_our_size(new_dataset, name):
    run = train_here(tiny_task(f"model.name={name}", "train.max_steps=1", "train.precision=bf16"), new_dataset())
    assert run.folder.read_result()["steps"] == 1


def test_frozen_stages_keep_the_starting_weights_and_statistics(new_dataset):
    task, dataset = tiny_task("model.pretrained=true", "model.trained_stages=1", "train.max_steps=3"), new_dataset()
    path = dataset.workspace.weights().local_path("test_resnet.r160_in1k.safetensors")
    path.parent.mkdir()
    network = timm.create_model("test_resnet", zero_init_last=False)
    network(torch.randn(8, 3, 32, 32))  # so that its running statistics are not those of a new model
    published = network.state_dict()
    save_file(published, path)
    run = train_here(task, dataset)
    trained = run.learner.model.network.state_dict()
    assert {name.split(".")[0] for name in trained if not torch.equal(trained[name], published[name])} == {
        "layer4",
        "fc",
    }

    save_file({name: tensor + 1 for name, tensor in published.items()}, path)
    assert start_run(task, dataset).job.id != run.job.id


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["model.name=resnet5O"], "Did you mean 'resnet50'"),
        (["model.name=resnet18.nope"], "resnet18.a1_in1k"),
        (["model.name=vgg11", "data.size=8"], "does not take data.size 8"),
    ],
)
def test_a_model_that_cannot_be_built_is_named(tmp_path, overrides, expected):
    with pytest.raises(InputError, match=expected):
        find_starting_point(tiny_task(*overrides), Workspace.create(str(tmp_path)))


@pytest.mark.gpu
def test_training_on_a_gpu_learns_in_mixed_precision(new_dataset):
    result = train_here(tiny_task("train.epochs=15", "train.precision=auto"), new_dataset(), device="cuda:0").folder.read_result()
    assert (result["precision"], result["loader"]) == ("bf16", "dali") and result["val_metrics"]["top1"] > 0.9
