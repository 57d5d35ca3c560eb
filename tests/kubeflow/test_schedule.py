"""A schedule fires by itself."""

import pytest
from kubeflow.kubeflow_site import slowly
from kubeflow.results import OVERRIDES, as_options, parameters, versions

from helpers import kfvision, kfvision_json, write_shapes
from s3_server import upload

pytestmark = pytest.mark.kubeflow


def test_it_trains_then_does_nothing_then_trains_on_new_files(site, folder, name, shapes, tmp_path):
    given = parameters(upload(shapes, f"{folder}/photos"), folder, name, [*OVERRIDES, "train.epochs=12"], nodes=1)
    made = kfvision_json("schedule", "create", *as_options(site, given), "--cron", "* * * * *")["schedules"][0]

    def firing(number):
        def runs():
            listed = site.kfp.list_runs(page_size=100, sort_by="created_at desc", namespace=site.kfp_namespace).runs
            return [one for one in reversed(listed or []) if one.recurring_run_id == made["id"]][number - 1 :]

        return site.run(slowly(runs)[0].run_id)

    try:
        assert firing(1).finish() == "SUCCEEDED"
        (first,) = versions(name)
        assert first["gate.outcome"] == "promoted"

        idle = firing(2)
        idle.said("snapshot", "nothing to decode")
        upload(write_shapes(tmp_path, 10, first_seed=1000), f"{folder}/photos")  # too late for this run
        assert idle.finish() == "SUCCEEDED"
        assert "nothing to train" in idle.log("train") and len(versions(name)) == 1

        third = firing(3)
    finally:
        is_only_paused = site.kfp_version < (2, 16)
        kfvision("schedule", "delete", name, "--namespace", site.namespace, status=int(is_only_paused))
    assert third.finish() == "SUCCEEDED" and "30 new or changed" in third.log("snapshot")
    if is_only_paused:
        kfvision("schedule", "delete", name, "--namespace", site.namespace)
    _, second = versions(name)
    assert second["dataset"] != first["dataset"] and second["run"] == third.id
    assert "champion" in second["gate.reason"]
    print(second["gate.outcome"], second["gate.reason"])
