"""What a run does when its pods are lost, queued, stuck or terminated. docs/cluster.md has the table."""

import json
import time

import pytest
from kubeflow.kubeflow_site import slowly
from kubeflow.results import (
    OVERRIDES,
    check_is_the_laptops,
    on_a_laptop,
    parameters,
    submit,
    submit_with_kfp,
    training_folder,
    versions,
)

from s3_server import upload

pytestmark = pytest.mark.kubeflow

LONG = [*OVERRIDES, "train.epochs=360", "validation.every_epochs=null", "checkpoint.every_steps=20"]
ENDLESS = [*LONG, "train.epochs=100000"]

# The launcher's child. The launcher then exits with 1.
KILL_THE_STEP = """
import os, pathlib
for process in pathlib.Path("/proc").glob("[0-9]*"):
    if (process / "cmdline").read_bytes().split(b"\\0")[1:3] == [b"-m", b"kfp.dsl.executor_main"]:
        os.kill(int(process.name), 9)
"""


@pytest.fixture
def given(shapes, folder, name):
    return parameters(upload(shapes, f"{folder}/photos"), folder, name, LONG)


@pytest.fixture
def unbroken(shapes, tmp_path):
    return on_a_laptop("train", shapes, tmp_path / "ws", LONG, "--procs", 2)


def wait_for_a_checkpoint(run, given, training_id):
    from kfvision.training.checkpoint_files import saved_steps

    run.said("train", "2 pods run")
    slowly(lambda: saved_steps(training_folder(given["workspace"], training_id).checkpoints))


def check_outcome(site, run, given, unbroken, is_retried):
    """Gives the notice, if the run failed."""
    notice = ""
    if is_retried:
        assert run.finish() == "SUCCEEDED" and not run.notices()
        assert "Attached to the" in run.log("train")
    else:
        assert run.finish() == "FAILED" and not versions(given["name"])
        (notice,) = run.notices()
        assert not run.jobs()
        run = submit(site, given)
        assert run.finish() == "SUCCEEDED" and "Resuming after step" in run.log("train")
    check_is_the_laptops(site, given, unbroken)
    return notice


def test_a_workers_pod_is_deleted(site, given, unbroken):
    run = submit(site, given)
    wait_for_a_checkpoint(run, given, unbroken["training"]["id"])
    (job,) = run.jobs()
    lost = run.workers(job)[0]["metadata"]["name"]
    site.kubectl("delete", "pod", lost, "--wait=false")
    assert run.finish() == "SUCCEEDED" and not run.notices()
    assert f"Pod {lost} was deleted or evicted" in run.log("train") and "Resuming after step" in run.log("train")
    check_is_the_laptops(site, given, unbroken)


@pytest.mark.parametrize("how", [["--wait=false"], ["--force", "--grace-period=0"]], ids=["drained", "vanished"])
def test_the_train_steps_pod_is_deleted(site, given, unbroken, how):
    run = submit(site, given)
    wait_for_a_checkpoint(run, given, unbroken["training"]["id"])
    pod = run.pods("train")[0]["metadata"]
    site.kubectl("delete", "pod", pod["name"], *how)

    def ending():
        phase = run.workflow["status"]["nodes"][pod["annotations"]["workflows.argoproj.io/node-id"]]["phase"]
        return phase in ("Error", "Failed") and phase

    has_vanished = slowly(ending) == "Error"  # Argo may see a drained pod's exit before the pod is gone
    assert has_vanished or "--force" not in how
    is_retried = site.kfp_version >= (2, 17) if has_vanished else site.kfp_version != (2, 17)
    notice = check_outcome(site, run, given, unbroken, is_retried)
    assert not notice or "The step train failed" in notice


def test_a_step_exits_1_once(site, given, unbroken):
    run = submit(site, given)
    wait_for_a_checkpoint(run, given, unbroken["training"]["id"])
    site.kubectl("exec", run.pods("train")[0]["metadata"]["name"], "-c", "main", "--", "python3", "-c", KILL_THE_STEP)
    notice = check_outcome(site, run, given, unbroken, is_retried=site.kfp_version != (2, 17))
    assert not notice or "The step train failed: main: Error (exit code 1)" in notice


def test_a_suspended_job_is_waited_for_and_terminate_leaves_no_worker(site, given):
    limit_s = site.settings["startTimeoutSeconds"]
    run = submit(site, given | {"overrides": " ".join(ENDLESS)})
    try:
        run.said("train", "Created the")
        (job,) = run.jobs()

        def suspend(value):
            spec = {"suspend": value} if job["kind"] == "TrainJob" else {"runPolicy": {"suspend": value}}
            site.kubectl(
                "patch", job["kind"], job["metadata"]["name"], "--type=merge", "-p", json.dumps({"spec": spec})
            )

        suspend(True)
        run.said("train", "is suspended, and waits for its queue")
        slowly(lambda: not run.workers(job), 300)
        time.sleep(limit_s + 10 if limit_s <= 120 else 0)
        assert run.state == "RUNNING"
        attempts = run.log("train").count("2 pods run")
        suspend(False)
        run.said("train", "2 pods run", attempts + 1)
        run.said("train", "Training: ")
        policies = site.get("networkpolicies")
        (policy,) = (one for one in policies if one["metadata"]["name"].startswith(job["metadata"]["name"]))
        selected = site.get("pods", "-l", "{}={}".format(*policy["spec"]["podSelector"]["matchLabels"].popitem()))
        assert len(selected) == 2 == len(run.workers(job))
    finally:
        site.kfp.terminate_run(run.id)
    asked_at = time.monotonic()
    slowly(lambda: not run.workers(job) and not run.jobs(), 60)
    print(f"No worker was left after {time.monotonic() - asked_at:.0f} s.")
    assert run.finish() != "SUCCEEDED" and not run.notices()
    slowly(lambda: not site.kubectl("get", "networkpolicy", policy["metadata"]["name"], "--ignore-not-found"), 60)


def test_a_step_that_cannot_start_fails_its_run_and_is_told_once(site, folder, name, pipeline_file):
    if site.settings["stepStartTimeoutSeconds"] > 300:
        pytest.skip("needs VALUES, or a steps.startTimeoutSeconds of 300 at most")
    # KFP mounts a claim that does not exist for this word.
    run = submit_with_kfp(site, pipeline_file, parameters(f"{folder}/kfp-workspace", folder, name))
    assert run.finish() == "FAILED"
    (notice,) = run.notices()
    assert "The step snapshot did not start" in notice and "persistentvolumeclaim" in notice
    assert "Use `kfvision submit`" in notice
