"""`schedule`, the chart's hook and `submit --require-promotion`, against the stand-in for KFP's API."""

import os
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from helpers import REPOSITORY, kfvision, kfvision_json, tiny_task
from kfp_api import KfpApi
from kfvision.errors import InputError
from kfvision.workspace import Workspace
from kfvision_pipelines import schedules
from kfvision_pipelines.chart_jobs import set_schedule, upload
from kfvision_pipelines.client import RunRequest, create_schedule, delete_schedule, submit, switch_schedule
from kfvision_pipelines.kfp_server import Server
from release_steps import GOOD, POOR, run_steps

COMPILED = str(REPOSITORY / "pipelines/compiled/pipeline.yaml")


@pytest.mark.parametrize(
    ("written", "sent", "times"),
    [
        ("0 2 * * *", "0 0 2 * * *", ["01-02T02:00", "01-03T02:00", "01-04T02:00"]),
        (" 30  6 * * 6-7", "0 30 6 * * 0,6", ["01-03T06:30", "01-04T06:30", "01-10T06:30"]),
        ("0 0 6 JUL,jan wed", "0 0 0 6 JUL,jan wed", ["01-06T00:00", "01-07T00:00", "01-14T00:00"]),
        ("@weekly", "0 0 0 * * 0", ["01-04T00:00", "01-11T00:00", "01-18T00:00"]),
    ],
)
def test_cron_from_noon_on_a_thursday(written, sent, times):
    assert schedules.for_kfp(written) == sent
    assert [at[5:16] for at in schedules.next_times(written, datetime(2026, 1, 1, 12, tzinfo=UTC))] == times


@pytest.mark.parametrize(
    "written", ["", "0 0 2 * * *", "0 24 * * *", "0 0 30 2 *", "0 0 L * *", "0 0 * * 1#2", "nightly"]
)
def test_what_is_no_plain_cron_is_refused(written):
    with pytest.raises(InputError, match="Give five fields"):
        schedules.for_kfp(written)


@pytest.mark.shared_data
def test_a_schedule_is_made_replaced_paused_and_deleted_by_its_name():
    with KfpApi(token="t").serving() as api:
        server = Server(api.address, "team", "t")
        words = "--host", api.address, "--namespace", "team", "--token", "t"
        upload(server, COMPILED, "v1")
        set_schedule(server, "0 5 * * *", {"data": "s3://b/other"}, paused=True)
        create_schedule(RunRequest("digits", "s3://b/old", "", "2024", []), "0 1 * * *", server, "e", "")
        request = "digits", "--data", "s3://b/p", "--name", "2024", "--nodes", 2, "--cron", "0 2 * * *"
        (made,) = kfvision_json("schedule", "create", *request, *words)["schedules"]
        charts, ours = api.schedules
        assert [at[10:] for at in made["next"]] == ["T02:00:00+00:00"] * 3 and charts["mode"] == "DISABLE"
        assert (ours["mode"], int(ours["max_concurrency"]), ours["no_catchup"]) == ("ENABLE", 1, True)
        assert ours["trigger"] == {"cron_schedule": {"cron": "0 0 2 * * *"}}
        assert ours["runtime_config"]["parameters"].items() >= {"name": "2024", "nodes": 2, "data": "s3://b/p"}.items()

        assert "2024\t0 2 * * *\tpaused" in kfvision("schedule", "pause", "2024", *words).stdout
        switch_schedule("2024", server, enabled=True)
        assert [one["enabled"] for one in kfvision_json("schedule", "list", *words)["schedules"]] == [False, True]
        set_schedule(server, "", {}, paused=False)
        with pytest.raises(InputError, match=r"no schedule '2025' \(there are: 2024\)"):
            delete_schedule("2025", server)
        delete_schedule("2024", server)
        assert not api.schedules


@pytest.mark.shared_data
def test_submit_reads_its_own_runs_verdict(shapes, tmp_path, monkeypatch, mlflow_server):
    settings = [GOOD, (*POOR, "gate.policy=manual"), GOOD]

    def execute(*_):
        return run_steps(tiny_task(*settings.pop(0), name="asked"), shapes, tmp_path, api.runs[-1]["run_id"])

    with KfpApi(execute).serving() as api:
        upload(server := Server(api.address), COMPILED, "v1")
        arguments = RunRequest("digits", "s3://b/p", "", "asked", []), server, "e", "", True, True
        with pytest.raises(InputError, match="Set MLFLOW_TRACKING_URI"):
            submit(*arguments)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server)
        assert submit(*arguments)[0]["gate"] == {"promoted": True}
        held = kfvision("submit", "digits", "--name", "asked", "--host", api.address, "--require-promotion", status=3)
        assert "kfvision promote models:/asked/2" in held.stdout
        assert submit(*arguments)[0]["gate"] == {"promoted": True}


@pytest.mark.shared_data
@pytest.mark.parametrize(("version", "modes"), [("unknown", ["DISABLE", "ENABLE"]), ("2.16.0", ["ENABLE"])])
def test_a_run_outlives_the_upgrade_that_replaces_its_schedule(version, modes):
    with KfpApi(version=version).serving() as api:
        upload(server := Server(api.address), COMPILED, "v1")
        set_schedule(server, "0 5 * * *", {"data": "s3://b/p"}, paused=False)
        api.runs.append(run := {"recurring_run_id": api.schedules[0]["recurring_run_id"], "state": "RUNNING"})
        set_schedule(server, "0 6 * * *", {"data": "s3://b/p"}, paused=False)
        assert api.runs == [run] and [one["mode"] for one in api.schedules] == modes
        run["state"] = "SUCCEEDED"
        set_schedule(server, "0 7 * * *", {"data": "s3://b/p"}, paused=False)
        assert len(api.schedules) == 1


@pytest.mark.shared_data
def test_the_charts_commands_for_uninstalling_and_for_gc_run(tmp_path):
    def run(*words, **variables):
        command = [sys.executable, "-m", "kfvision_pipelines.chart_jobs", *words]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)

    with KfpApi().serving() as api:
        upload(Server(api.address), str(REPOSITORY / "pipelines/compiled/pipeline.yaml"), "v1")
        set_schedule(Server(api.address), "0 2 * * *", {"data": "s3://bucket/photos"}, paused=False)
        assert api.schedules and run("uninstall", KF_PIPELINES_ENDPOINT=api.address).returncode == 0
    assert not api.schedules
    refused = run("gc", "7")
    assert refused.returncode == 2 and "workspace is empty" in refused.stderr
    assert run("gc", "7", KFVISION_WORKSPACE=Workspace.create(str(tmp_path)).store.uri).returncode == 0
