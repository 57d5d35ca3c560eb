"""Workers, pods, the launcher and the API server fail in turn, while one training goes on."""

import os
import re
import signal
from pathlib import Path

import pytest
from cluster.installed_site import VOLUME
from cluster.train_step import OVERRIDES, WITH_VOLUME, TrainStep

from helpers import wait_for
from kfvision.launch.heartbeat import read_heartbeats
from kfvision.training.checkpoint_files import saved_steps
from real_workers import Training

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def unbroken(shapes, tmp_path_factory):
    training = Training(
        shapes, tmp_path_factory.mktemp("unbroken"), *OVERRIDES, OMP_NUM_THREADS="1", MLFLOW_TRACKING_URI=""
    )
    return training.run(procs=2)[0]


def lose_a_worker_and_then_a_pod(site, step):
    """Gives the number of steps that were done twice."""
    step.wait_for_steps(10)
    site.kubectl("exec", step.pod_of(1), "--", "sh", "-c", f"kill -9 {read_heartbeats(step.folder)[1].pid}")
    assert f"In pod {step.pod_of(1)}: Worker 1 was killed by SIGKILL" in step.said("Restarting the workers")
    saved = saved_steps(step.folder.checkpoints)[-1]
    lost = step.updates() - saved
    step.said(f"Resuming after step {saved}.")
    assert 0 <= lost <= 7

    step.wait_for_steps(2)
    site.kubectl("delete", "pod", first := step.pod_of(0), "--wait=false")
    said = step.said("is saved. Restarting")
    saved = int(re.search(rf"Pod {first} was deleted or evicted.* Step (\d+) is saved", said)[1])
    assert saved == step.updates() - lost
    step.said(f"Resuming after step {saved}.")
    return lost


def check_end(step, unbroken, lost):
    step.hurry()
    assert step.finish() == 0
    result = step.folder.read_result()
    assert result["weights_sha256"] == unbroken["weights_sha256"] and step.updates() == result["steps"] + lost


def test_a_pytorch_job_loses_a_worker_a_pod_its_launcher_and_the_api_server(site, folder, shapes, unbroken):
    site.install("training.kind=PyTorchJob", WITH_VOLUME)
    step = TrainStep(site, shapes, folder)
    lost = lose_a_worker_and_then_a_pod(site, step)

    (job,), pods = site.jobs(), {pod["metadata"]["uid"] for pod in site.workers().values()}
    step.workflow.kill(step.pod)
    step.start(attempt=1)
    step.said("Attached to the PyTorchJob")
    step.said("pods run")
    os.kill(int(Path(os.environ["NODE_APISERVER_PID_FILE"]).read_text()), signal.SIGKILL)
    step.wait_for_steps(10)
    wait_for(lambda: os.system("kubectl get --raw /readyz > /dev/null 2>&1") == 0)
    assert [one["metadata"]["uid"] for one in site.jobs()] == [job["metadata"]["uid"]]
    assert {pod["metadata"]["uid"] for pod in site.workers().values()} == pods
    check_end(step, unbroken, lost)
    assert "Restarting" not in step.workflow.log(step.pod)


def test_a_train_job_on_a_volume_loses_a_worker_and_a_pod(site, shapes, unbroken):
    site.install("training.kind=TrainJob", WITH_VOLUME)
    step = TrainStep(site, shapes, VOLUME / "workspace")
    check_end(step, unbroken, lose_a_worker_and_then_a_pod(site, step))


@pytest.mark.long
@pytest.mark.parametrize("kind", ["PyTorchJob", "TrainJob"])
def test_all_pods_take_more_micro_batches_when_one_runs_out_of_memory(site, folder, shapes, kind):
    site.install(f"training.kind={kind}", WITH_VOLUME)
    step = TrainStep(site, shapes, folder, overrides=("train.max_steps=4", "model.options.room=4", "faults.restarts=0"))
    step.hurry()
    step.said("Worker 1 ran out of memory in a step, with 8 samples at a time. Restarting")
    assert step.finish() == 0 and step.folder.read_result()["pieces"] == 2


def test_workers_whose_launcher_is_gone_save_and_end(site, folder, shapes):
    site.install("training.kind=PyTorchJob,training.orphanAfterSeconds=10,training.ttlSeconds=0", WITH_VOLUME)
    step = TrainStep(site, shapes, folder)
    step.wait_for_steps(1)
    step.workflow.kill(step.pod)
    site.wait_until_no_job()
    assert saved_steps(step.folder.checkpoints)[-1] == step.updates() and step.folder.has_stopped()


@pytest.mark.long
def test_an_elastic_job_starts_with_one_pod_and_takes_in_the_second(site, folder, shapes, unbroken):
    site.install("training.kind=PyTorchJob,training.minNodes=1", WITH_VOLUME)
    site.kubectl("create", "quota", "few", "--hard=pods=4")  # MLflow, the watchdog, the step and one worker
    step = TrainStep(site, shapes, folder)
    assert "exceeded quota" in step.said("1 pods run")
    step.wait_for_steps(3)
    site.kubectl("delete", "quota", "--all")
    assert "More pods have come" in step.said("2 pods run")
    step.hurry()
    assert step.finish() == 0
    result = step.folder.read_result()
    assert (result["workers"], result["plan_sha256"], step.updates()) == (2, unbroken["plan_sha256"], result["steps"])
