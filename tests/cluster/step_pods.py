"""What the stand-ins for KFP's backend and for Argo share: a Workflow object, and pods that belong to it."""

import contextlib
import copy
import itertools
import json
import os
import signal
import subprocess
import time
from pathlib import Path

from helpers import wait_for

OUTPUTS = Path("/tmp/step-outputs")  # the node's side of the claim of that name


def kubectl(*words, body=None):
    done = subprocess.run(["kubectl", *words], input=body and json.dumps(body), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


class StepFailed(Exception):
    pass


class Workflow:
    def __init__(self, api, spec=None):
        self.api, self.pods, self.logs, self._numbers = api, [], {}, itertools.count()
        body = {"apiVersion": "argoproj.io/v1alpha1", "kind": "Workflow", "metadata": {"generateName": "run-"}}
        self.object = api.call("POST", "Workflow", body=body | {"spec": spec or {}}, fieldValidation="Strict")

    def start(self, step, pod, attempt=0):
        """The container `main` finds its folder for outputs at /tmp/outputs."""
        metadata = self.object["metadata"]
        name = f"{metadata['name']}-{step}-{next(self._numbers)}"
        owner = {key: self.object[key] for key in ("apiVersion", "kind")} | {
            key: metadata[key] for key in ("name", "uid")
        }
        pod, node = copy.deepcopy(pod), {"workflows.argoproj.io/node-name": f"{metadata['name']}.{step}({attempt})"}
        pod.setdefault("volumes", []).append({"name": "outputs", "persistentVolumeClaim": {"claimName": OUTPUTS.name}})
        (main,) = pod["containers"]
        main.setdefault("volumeMounts", []).append({"name": "outputs", "mountPath": "/tmp/outputs", "subPath": name})
        body = {"metadata": {"name": name, "annotations": node, "ownerReferences": [owner]}}
        body["spec"] = pod | {"restartPolicy": "Never"}
        self.api.call("POST", "Pod", body=body, fieldValidation="Strict")
        self.pods.append(name)
        return name

    def log(self, pod):
        with contextlib.suppress(AssertionError):
            self.logs[pod] = kubectl("logs", pod, "-n", self.api.namespace)
        return self.logs.get(pod, "")

    def wait_for_line(self, pod, text, times=1, seconds=120):
        deadline = time.monotonic() + seconds
        while True:
            has_ended = self.exit_status(pod) is not None
            if (log := self.log(pod)).count(text) >= times:
                return log
            assert not has_ended and time.monotonic() < deadline, log
            time.sleep(0.5)

    def exit_status(self, pod):
        for container in self.api.get("Pod", pod)["status"].get("containerStatuses", ()):
            return container["state"].get("terminated", {}).get("exitCode")
        return None

    def finish(self, pod, seconds=240):
        try:
            wait_for(lambda: time.sleep(0.3) or self.exit_status(pod) is not None, seconds)
        finally:
            print(f"--- {pod}\n{self.log(pod)}")
        return self.exit_status(pod)

    def run(self, step, pod):
        """Gives the folder of the outputs. Like KFP 2.17, it does not retry a step that fails."""
        if self.finish(name := self.start(step, pod)) != 0:
            raise StepFailed(name)
        return OUTPUTS / name

    def signal(self, pod, how):
        """Every process of the pod, as Argo's executor passes a signal on. Those of the node are all the test's own."""
        for environment in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if f"HOSTNAME={pod}".encode() in environment.read_bytes().split(b"\0"):
                    os.kill(int(environment.parent.name), signal.Signals[how])

    def kill(self, pod, how="SIGKILL"):
        self.signal(pod, how)
        assert self.finish(pod) == 128 + signal.Signals[how]

    def delete(self):
        self.api.delete("Workflow", self.object)
