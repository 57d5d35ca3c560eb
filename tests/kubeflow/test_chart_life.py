"""The chart's schedules, and its removal. It changes the release, so it runs last and alone."""

import os

import pytest
from kubeflow.chart import helm, install

pytestmark = [pytest.mark.kubeflow, pytest.mark.skipif(not os.environ.get("VALUES"), reason="needs VALUES")]


def test_gc_runs_and_uninstalling_removes_the_schedule(site, folder, shapes):
    from kubeflow.kubeflow_site import slowly

    from helpers import prepared, tiny_task
    from kfvision.storage import open_store

    def schedules():
        listed = site.kfp.list_recurring_runs(page_size=100, namespace=site.kfp_namespace).recurring_runs or []
        return [one for one in listed if one.display_name == "kfvision (chart)"]

    prepared(tiny_task(), shapes, folder)
    snapshots = open_store(folder).child("snapshots")
    assert list(snapshots.walk())
    pipeline = {"cron": "0 2 29 2 *", "parameters": {"data": f"{folder}/photos"}}
    said = install(site, workspace=folder, pipeline=pipeline, gc={"cron": "* * * * *", "keepDays": 0})
    assert "The schedule is next due" in said and len(schedules()) == 1
    slowly(lambda: site.get("cronjob", "kfvision-gc")["status"].get("lastSuccessfulTime"), 300)
    assert not list(snapshots.walk())

    helm(site, "uninstall", "kfvision", "--wait")
    assert not schedules()
