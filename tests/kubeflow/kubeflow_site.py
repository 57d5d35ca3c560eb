"""A real Kubeflow with the chart on it, through kubectl and KFP's own client."""

import json
import os
import subprocess
import time
import warnings
from functools import cached_property
from pathlib import Path

import kfp
import requests

from helpers import wait_for

ENDS = ("SUCCEEDED", "FAILED", "CANCELED")
SECONDS_FOR_A_RUN = 1800


def slowly(condition, seconds=SECONDS_FOR_A_RUN):
    return wait_for(lambda: condition() or time.sleep(2), seconds)


class Site:
    def __init__(self):
        self.namespace, self.endpoint = os.environ["NAMESPACE"], os.environ["KF_PIPELINES_ENDPOINT"].rstrip("/")
        self.token = os.environ.get("KFVISION_KFP_TOKEN")
        self.is_the_test_node = "NODE_ADDRESS" in os.environ

    def kubectl(self, *words, body=None):
        command = ["kubectl", "-n", self.namespace, *words]
        done = subprocess.run(command, input=body and json.dumps(body), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def get(self, kind, *words):
        found = json.loads(self.kubectl("get", kind, *words, "-o", "json"))
        return found.get("items", found)

    @cached_property
    def kfp(self):
        with warnings.catch_warnings(action="ignore"):
            return kfp.Client(self.endpoint, namespace=self.namespace, existing_token=self.token)

    @cached_property
    def health(self):
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        return requests.get(f"{self.endpoint}/apis/v2beta1/healthz", headers=headers, timeout=30).json()

    @property
    def kfp_namespace(self):
        return self.namespace if self.health.get("multi_user") else None

    @property
    def kfp_version(self):
        tag = self.health.get("tag_name") or self.health["apiServerTagName"]
        return (2, 15) if tag == "unknown" else tuple(map(int, tag.removeprefix("v").split(".")[:2]))

    @cached_property
    def settings(self):
        return json.loads(self.get("configmap", "kfvision")["data"]["settings.json"])

    @cached_property
    def job_kind(self):
        """As the chart's `auto` picks it."""
        if self.settings["kind"] != "auto":
            return self.settings["kind"]
        return "TrainJob" if "trainjobs" in self.kubectl("api-resources", "-o", "name") else "PyTorchJob"

    def run(self, run_id):
        (workflow,) = slowly(lambda: self.get("workflows", "-l", f"pipeline/runid={run_id}"), 120)
        return Run(self, workflow, run_id)


class Run:
    def __init__(self, site, workflow, run_id=None):
        """Without an id, it is Argo's alone."""
        self.site, self.name, self.uid = site, workflow["metadata"]["name"], workflow["metadata"]["uid"]
        self.id = run_id
        print(f"The run is the Workflow {self.name}.")

    @property
    def workflow(self):
        return self.site.get("workflow", self.name)

    @property
    def state(self):
        if self.id:
            return self.site.kfp.get_run(self.id).state
        return self.workflow.get("status", {}).get("phase", "").upper().replace("ERROR", "FAILED")

    def finish(self):
        slowly(lambda: self.state in ENDS)
        if self.state != "SUCCEEDED":
            for node in self.workflow["status"].get("nodes", {}).values():
                if node["type"] == "Pod" and node["phase"] != "Succeeded":
                    print(node["name"], node["phase"], node.get("message"))
        return self.state

    def pods(self, step):
        """Of its tries and parts, the oldest first."""
        pods = self.site.get("pods", "-l", f"workflows.argoproj.io/workflow={self.name}")
        mine = [pod for pod in pods if step in _component_of(pod)]
        return sorted(mine, key=lambda pod: pod["metadata"]["creationTimestamp"])

    def log(self, step):
        started = [pod for pod in self.pods(step) if pod["status"]["phase"] != "Pending"]
        logs = (["logs", pod["metadata"]["name"], "-c", "main", "--ignore-errors"] for pod in started)
        command = ["kubectl", "-n", self.site.namespace]  # a pod may go meanwhile
        return "".join(subprocess.run(command + words, capture_output=True, text=True).stdout for words in logs)

    def said(self, step, text, times=1):
        def has_said():
            has_ended = self.state in ENDS
            log = self.log(step)
            assert log.count(text) >= times or not has_ended, f"{self.finish()}\n{log}"
            return log.count(text) >= times and log

        return slowly(has_said)

    def jobs(self):
        return self.site.get(self.site.job_kind, "-l", f"kfvision.io/workflow={self.uid}")

    def workers(self, job):
        pods = self.site.get("pods", "-l", "app.kubernetes.io/component=worker")
        return [pod for pod in pods if pod["metadata"]["name"].startswith(job["metadata"]["name"])]

    def notices(self):
        """The texts of its failures, once the watchdog is done with it."""
        slowly(lambda: self.workflow["metadata"]["labels"].get("kfvision.io/notice") == "settled", 120)
        if file := os.environ.get("WEBHOOK_POSTS"):
            posts = map(json.loads, Path(file).read_text().splitlines())
            return [one["text"] for one in posts if (one["event"], one.get("run")) == ("failed", self.id or self.name)]
        log = self.site.kubectl("logs", "deployment/kfvision-watchdog")
        return log.split(f"The run {self.name} failed.")[1:]


def _component_of(pod):
    """As a list, which is empty for a driver."""
    (main,) = (one for one in pod["spec"]["containers"] if one["name"] == "main")
    words = main.get("command", []) + main.get("args", [])
    marks = ("--function_to_execute", "kfvision_pipelines.argo_step")
    return [words[words.index(mark) + 1] for mark in marks if mark in words]
