"""The chart's watchdog, on Workflows whose status is written here in the words of Argo 4.0 under KFP 2.17."""

import json
import os

import pytest
from cluster.job_status import now
from cluster.step_pods import Workflow

from helpers import wait_for
from webhook_receiver import receiving_posts

pytestmark = pytest.mark.cluster

OURS = {"workflowTemplateRef": {"name": "kfvision"}}
STEPS = "run(0).root(0).exit-handler-1(0)"
LONG_AGO = "2020-01-01T00:00:00Z"
FAILED_AT_ONCE = {
    "apiVersion": "argoproj.io/v1alpha1",
    "kind": "Workflow",
    "metadata": {"generateName": "run-", "labels": {"workflows.argoproj.io/completed": "true"}},
    "spec": OURS,
    "status": {"phase": "Failed", "message": "invalid spec"},
}


def run_with(site, *tries, spec=OURS):
    name = Workflow(site.api, spec).object["metadata"]["name"]
    nodes = {
        str(number): {
            "id": str(number),
            "type": "Pod",
            "name": node,
            "phase": phase,
            "message": message,
            "startedAt": at,
        }
        for number, (node, phase, message, at) in enumerate(tries)
    }
    site.api.patch("Workflow", name, {"status": {"phase": "Running", "nodes": nodes}})
    return name


def test_it_stops_a_stuck_run_and_tells_of_each_failed_one_once(site):
    def label(name):
        return site.api.get("Workflow", name)["metadata"].get("labels", {}).get("kfvision.io/notice")

    def is_stopped(name):
        return site.api.get("Workflow", name)["spec"].get("shutdown") == "Terminate"

    unschedulable = f"{STEPS}.evaluate(0).executor(0)", "Pending", "Unschedulable: Insufficient nvidia.com/gpu."
    vanished = f"{STEPS}.commit(0).executor(0)", "Error", "pod deleted", LONG_AGO
    retried = f"{STEPS}.commit(0).executor(1)", "Succeeded", "", LONG_AGO
    out_of_memory = f"{STEPS}.train(0).executor(0)", "Failed", "main: OOMKilled (exit code 137)", now()
    with receiving_posts(os.environ["NODE_ADDRESS"]) as (url, posts):
        site.install(f"env[0].name=KFVISION_WEBHOOK_URL,env[0].value={url}", "s3.existingSecret=absent")
        anothers = run_with(site, (*unschedulable, LONG_AGO), spec={})
        patient, stuck = (run_with(site, (*unschedulable, since)) for since in (now(), LONG_AGO))
        killed, recovered = run_with(site, vanished, retried, out_of_memory), run_with(site, vanished, retried)
        by_a_person = run_with(site, out_of_memory, spec=OURS | {"activeDeadlineSeconds": 0})
        taking_turns = run_with(site, (*unschedulable, LONG_AGO), (f"{STEPS}.prepare(0)", "Running", "", now()))
        hung = run_with(site, (f"{STEPS}.gate-driver(0)", "Running", "", LONG_AGO))
        never_seen = site.api.call("POST", "Workflow", body=FAILED_AT_ONCE)["metadata"]["name"]
        ends = {stuck: "Failed", killed: "Failed", recovered: "Succeeded", by_a_person: "Failed"}
        wait_for(
            lambda: (
                is_stopped(stuck) and is_stopped(hung) and all(map(label, [patient, taking_turns, never_seen, *ends]))
            ),
            60,
        )
        for name, phase in ends.items():
            completed = {"labels": {"workflows.argoproj.io/completed": "true"}}
            site.api.patch("Workflow", name, {"metadata": completed, "status": {"phase": phase}})
        wait_for(lambda: {label(name) for name in ends} == {"settled"}, 60)
        told = sorted((one["text"], one["run"]) for one in map(json.loads, posts.read_text().splitlines()))
    assert not any(map(is_stopped, [patient, taking_turns, anothers])) and not label(anothers)
    assert [run for _, run in told] == [never_seen, stuck, killed] and told.pop(0)[0] == "The run failed: invalid spec"
    assert "evaluate did not start in 3600 s" in told[0][0] and "Insufficient nvidia.com/gpu" in told[0][0]
    assert told[1][0] == "The step train failed: main: OOMKilled (exit code 137)"
    site.kubectl("delete", "workflows", "--all")
