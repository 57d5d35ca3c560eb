"""The pipeline's train step alone, as a pod, on small_net."""

import contextlib
import json
import time

from cluster.installed_site import VOLUME
from kubernetes.client import ApiException
from urllib3.exceptions import HTTPError

from helpers import SMALL_NET, prepared, tiny_task, wait_for
from kfvision.launch.kubernetes.rendezvous import Rendezvous
from kfvision.launch.spec import describe_job
from kfvision.training.training_folder import TrainingFolder

WITH_VOLUME = "claims[0].name=volume,claims[0].mountPath=/volume"
OVERRIDES = "train.epochs=120", "validation.every_epochs=null", "checkpoint.every_steps=7", "faults.grace_s=20"


class TrainStep:
    """Its workers are slow until `hurry`, and count their updates on the volume."""

    def __init__(self, site, shapes, workspace, gpus_per_node=0, overrides=()):
        self.site, self.run = site, site.new_run("default-editor")
        task = tiny_task(SMALL_NET, *OVERRIDES, *overrides)
        dataset, _ = prepared(task, shapes, workspace)
        self.folder = TrainingFolder(dataset.workspace.training(describe_job(task, dataset).id))
        for path in VOLUME.rglob("*"):
            path.chmod(0o777)  # pods run as another user
        (VOLUME / "slow").touch()
        (VOLUME / "updates").unlink(missing_ok=True)
        recipe, uri = json.dumps(task.recipe.model_dump(mode="json")), dataset.store.uri.replace(str(VOLUME), "/volume")
        self._pod = self.run.pod(
            "train", {"recipe": recipe, "dataset": uri, "nodes": 2, "gpus_per_node": gpus_per_node}
        )
        self.workflow = self.run.workflow
        self.start()

    def start(self, attempt=0):
        self.pod = self.workflow.start("train", self._pod, attempt)

    def said(self, text, times=1, seconds=120):
        return self.workflow.wait_for_line(self.pod, text, times, seconds)

    def finish(self):
        return self.workflow.finish(self.pod)

    def hurry(self):
        (VOLUME / "slow").unlink()

    def updates(self):
        return (VOLUME / "updates").stat().st_size if (VOLUME / "updates").exists() else 0

    def wait_for_steps(self, count):
        wanted = self.updates() + count

        def has_come():
            time.sleep(0.2)
            with contextlib.suppress(ApiException, HTTPError):  # the API server may be restarting
                assert self.workflow.exit_status(self.pod) is None, self.workflow.log(self.pod)
            return self.updates() >= wanted

        wait_for(has_come, 90)

    def pod_of(self, rank):
        return Rendezvous(self.folder.store).read().members[rank].name
