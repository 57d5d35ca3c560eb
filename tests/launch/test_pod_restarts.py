"""The restart logic of a job, with no cluster. The launcher, each pod's first process and their files are real.

Each pod is a thread. The API server with its operator, and torchrun with its workers, are stand-ins.
"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from helpers import wait_for
from kfvision.errors import InputError, KfvisionError, Stopped, Unavailable
from kfvision.launch.heartbeat import Failure, Heartbeat, write_heartbeat
from kfvision.launch.kubernetes import group, pod
from kfvision.launch.kubernetes.api_server import PODS
from kfvision.launch.kubernetes.group import ClusterGroup, giving_up_once
from kfvision.launch.kubernetes.manifests import PYTORCH_JOB, JobRequest
from kfvision.launch.kubernetes.rendezvous import Order, Rendezvous, WorkerPod
from kfvision.launch.kubernetes.site import ChartSettings, Site
from kfvision.launch.supervisor import run_workers
from kfvision.recipe.schema import FaultsSection
from kfvision.storage import open_store
from kfvision.training.training_folder import Job, TrainingFolder

GRACE_S = 7
SETTINGS = {
    **dict.fromkeys(["workspace", "queue", "workerImage", "gpuResource"], ""),
    **dict.fromkeys(["maxParts", "filesPerPart", "ttlSeconds", "maxPodRestarts"], 1),
    **dict.fromkeys(["deadlineSeconds", "startTimeoutSeconds", "orphanAfterSeconds"], 60),
    "env": [],
    "kind": "PyTorchJob",
    "minNodes": 0,
    "rdmaResources": {},
    "podTemplate": {"spec": {"containers": [{"image": "ours:1"}]}},
}


class Workers:
    """Stands in for torchrun. They run until the test or their pod ends them."""

    def __init__(self, folder, options, variables):
        self._folder, self._ended = folder, threading.Event()
        self.options, self.variables = dict(option[2:].split("=", 1) for option in options), variables
        self.grace_s, self.was_asked_to_stop = None, False

    def has_ended(self, within_s):
        return self._ended.wait(within_s)

    def ask_to_stop(self):
        self.was_asked_to_stop = True

    def end(self, grace_s):
        self.grace_s = grace_s
        if grace_s:
            self._folder.write_status("stopped", 5, 10, resumed_from_step=5)
        self._ended.set()

    def exit(self):
        self._ended.set()


class Cluster:
    """Stands in for the API server and the operator. A pod exists once the test has added it."""

    namespace = "team"

    def __init__(self, folder, threads):
        self.folder, self._threads = folder, threads
        self.job, self.deletions, self.pods, self.processes, self.workers = None, 0, {}, {}, []

    def serves(self, resource):
        return resource == PYTORCH_JOB.resource

    def get(self, resource, name):
        return None if resource == PODS else self.job

    def create(self, resource, body, dry_run=False):
        if not dry_run:
            created = {"uid": "job", "creationTimestamp": datetime.now(UTC).isoformat()}
            self.job = body | {"metadata": body["metadata"] | created}
        return self.job

    def delete(self, resource, target):
        self.job, self.deletions = None, self.deletions + 1

    def list(self, resource, **selectors):
        return list(self.pods.values()) if resource == PODS and self.job else []

    def log(self, name, **query):
        return "" if "timestamps" in query else f"said by {name}"

    def add_pod(self, number, orphan_after_s=60):
        """Gives the future of its exit status."""
        uid = f"uid-{number}"
        container = {"name": "pytorch", "restartCount": 0, "state": {"running": {}}}
        status = {"podIP": f"10.0.0.{number}", "containerStatuses": [container]}
        self.pods[number] = {"metadata": {"name": f"w-{number}", "uid": uid}, "status": status}
        self.processes[number] = pod.Pod(self.folder.store.uri, uid, 1, GRACE_S, orphan_after_s)
        return self._threads.submit(self.processes[number].serve)

    def start_workers(self, folder, count, options, variables):
        self.workers.append(workers := Workers(folder, options, variables))
        return workers

    def attempt(self, number, nodes):
        """Waits until that many pods run it, and gives their workers by address."""

        def found():
            ours = [one for one in self.workers if one.options["rdzv-id"] == str(number)]
            return sorted(ours, key=lambda one: one.options["local-addr"])

        wait_for(lambda: len(found()) == nodes, 20)
        return found()

    def launch(self, nodes, polls=(), restarts=1, **settings):
        """Gives the future of the number of restarts."""
        site = Site(self, ChartSettings.model_validate(SETTINGS | settings))
        request = JobRequest(self.folder.store.uri, nodes, 0, GRACE_S, "ours:1", None)

        def run():
            with ClusterGroup(self.folder, site, request) as pods:
                return run_workers(self.folder, pods, FaultsSection(restarts=restarts), polls)

        return self._threads.submit(run)

    def finish(self, attempt):
        self.folder.write_result({})
        for workers in attempt:
            workers.exit()


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    for module, name in ((group, "_POLL_S"), (group, "_PODS_POLL_S"), (group, "_FOLLOWING_S"), (pod, "_POLL_S")):
        monkeypatch.setattr(module, name, 0.01)
    monkeypatch.setattr(pod, "EXIT_MARGIN_S", 10**6)  # or a terminated pod would end this process
    folder = TrainingFolder(open_store(str(tmp_path)))
    folder.write_job(Job("id", {}, "dataset", None, None, 10))
    with ThreadPoolExecutor(8) as threads:
        made = Cluster(folder, threads)
        monkeypatch.setattr(pod, "Torchrun", made.start_workers)
        yield made
        folder.write_result({})
        made.pods.clear()
        for process in made.processes.values():
            process.terminate()


def members(*numbers):
    return tuple(WorkerPod(f"10.0.0.{number}", f"w-{number}", f"uid-{number}", 0) for number in numbers)


def fail(cluster, attempt, rank, failure):
    write_heartbeat(cluster.folder, Heartbeat(rank, 0, time.time(), "loading data", 1, failure))
    attempt[rank].exit()


def test_an_order_is_read_back_and_a_damaged_one_orders_nothing(tmp_path):
    rendezvous, order = Rendezvous(open_store(str(tmp_path))), Order(3, members(1, 2), 1.5, "beat")
    assert rendezvous.read() == Order()
    rendezvous.write(order)
    rendezvous.report_end(3, "uid-2")
    assert (rendezvous.read(), rendezvous.ended(3), rendezvous.ended(4)) == (order, {"uid-2"}, set())
    (tmp_path / "cluster/order.json").write_text("{")
    assert rendezvous.read() == Order()


def test_a_pod_runs_each_of_its_attempts_once_and_saves_when_it_is_terminated(cluster):
    rendezvous, exit_status = Rendezvous(cluster.folder.store), cluster.add_pod(2)
    rendezvous.write(Order(1, members(1, 2)))
    (first,) = cluster.attempt(1, nodes=1)
    assert first.options["rdzv-endpoint"] == "10.0.0.1:29400" and first.options["rdzv-conf"].startswith("is_host=0")
    assert first.variables == {"KFVISION_S3_PATIENCE_S": "60"}
    rendezvous.write(Order(2, members(1, 3)))
    wait_for(lambda: rendezvous.ended(1) == {"uid-2"})
    rendezvous.write(Order(3, members(2, 3)))
    (third,) = cluster.attempt(3, nodes=1)
    assert third.options["rdzv-conf"].startswith("is_host=1")
    cluster.processes[2].terminate()
    assert exit_status.result(20) == 143 and cluster.workers == [first, third]
    assert (first.grace_s, third.grace_s, third.was_asked_to_stop) == (0, GRACE_S, True)


def test_a_pod_whose_launcher_falls_silent_saves_and_ends_as_done(cluster):
    Rendezvous(cluster.folder.store).write(Order(1, members(1)))
    assert cluster.add_pod(1, orphan_after_s=0.5).result(20) == 0
    assert [workers.grace_s for workers in cluster.workers] == [GRACE_S]


def test_a_lost_pod_is_named_and_its_replacement_joins_the_next_attempt(cluster, capsys):
    survivor, _, restarts = cluster.add_pod(1), cluster.add_pod(2), cluster.launch(nodes=2)
    first = cluster.attempt(1, nodes=2)
    del cluster.pods[2]
    cluster.add_pod(3)
    second = cluster.attempt(2, nodes=2)
    assert first[0].grace_s == 0 and [one.options["local-addr"] for one in second] == ["10.0.0.1", "10.0.0.3"]
    cluster.finish(second)
    assert (restarts.result(20), survivor.result(20), cluster.deletions) == (1, 0, 1)
    assert "Pod w-2 was deleted or evicted. Restarting the workers (1 of 1)." in capsys.readouterr().err


def test_faults_without_progress_are_given_up_with_the_pod_and_its_log(cluster):
    cluster.add_pod(1), cluster.add_pod(2)
    restarts = cluster.launch(nodes=2)
    for number in (1, 2):
        fail(cluster, cluster.attempt(number, nodes=2), 1, Failure("The device fell off.", may_pass=True))
    with pytest.raises(KfvisionError, match=r"(?s)In pod w-2: The device fell off\..*said by w-2"):
        restarts.result(20)
    assert len(cluster.workers) == 4 and cluster.folder.read_status()["state"] == "failed"


def test_an_elastic_job_starts_with_fewer_pods_and_saves_before_it_grows(cluster, monkeypatch):
    monkeypatch.setattr(group, "_WAIT_FOR_ALL_S", 0.05)
    cluster.add_pod(1)
    restarts = cluster.launch(nodes=2, restarts=0, minNodes=1)
    (alone,) = cluster.attempt(1, nodes=1)
    cluster.add_pod(2)
    cluster.finish(cluster.attempt(2, nodes=2))
    assert restarts.result(20) == 1 and (alone.options["nnodes"], alone.grace_s) == ("1", GRACE_S)


def test_pods_that_do_not_come_end_the_wait(cluster):
    cluster.add_pod(1)
    with pytest.raises(KfvisionError, match=r"startTimeoutSeconds\), 1 of the 2 pods"):
        cluster.launch(nodes=2, startTimeoutSeconds=0).result(20)
    assert not cluster.workers and cluster.deletions == 1


def raise_once_workers_run(cluster, error):
    def poll():
        if cluster.workers:
            raise error

    return [poll]


def test_a_stop_deletes_the_job_once(cluster):
    cluster.add_pod(1)
    with pytest.raises(Stopped, match="checkpoints that the workers have written are kept"):
        cluster.launch(1, raise_once_workers_run(cluster, Stopped())).result(20)
    assert cluster.deletions == 1


def test_after_an_outage_the_steps_retry_attaches_to_the_workers_that_still_run(cluster):
    cluster.add_pod(1)
    with pytest.raises(Unavailable):
        cluster.launch(1, raise_once_workers_run(cluster, Unavailable("The bucket is away."))).result(20)
    assert cluster.deletions == 0
    assert cluster.launch(1, [lambda: cluster.finish(cluster.workers)]).result(20) == 0
    assert [workers.grace_s for workers in cluster.workers] == [None]


@pytest.mark.parametrize(("error", "is_final"), [(InputError("Bad."), True), (Unavailable("Away."), False)])
def test_a_retry_does_not_start_a_training_that_has_given_up(tmp_path, error, is_final):
    def runs(is_a_retry):
        try:
            with giving_up_once(open_store(str(tmp_path)), SimpleNamespace(owner=None, is_a_retry=is_a_retry)):
                return True
        except InputError:
            return False

    first_try = SimpleNamespace(owner=None, is_a_retry=False)
    with pytest.raises(type(error)), giving_up_once(open_store(str(tmp_path)), first_try):
        raise error
    assert (runs(is_a_retry=True), runs(is_a_retry=False)) == (not is_final, True)


@pytest.mark.parametrize(
    ("later", "is_lost"),
    [({"metadata": {}}, False), ({"metadata": {"deletionTimestamp": "now"}}, True), (None, True)],
    ids=["terminated", "deleted", "deleted by force"],
)
def test_a_stopped_step_knows_whether_it_loses_its_pod(monkeypatch, later, is_lost):
    answers = iter([{"metadata": {"name": "step"}}, later])
    monkeypatch.setattr("kfvision.launch.kubernetes.site.is_in_pod", lambda: True)
    assert Site(SimpleNamespace(get=lambda *_: next(answers)), None).is_losing_its_pod() == is_lost
