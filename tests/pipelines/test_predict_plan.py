"""The steps of kfvision-predict, in this process."""

import json
import re
import shutil
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import write_shapes
from kfvision.data.source import archives
from kfvision.errors import InputError
from kfvision.gc.collect import collect
from kfvision.inference.predictor import Predictor
from kfvision.launch.kubernetes import workflows
from kfvision.registry.client import connect
from kfvision.steps import predict, predict_plan
from kfvision.steps.follow_plan import check_drift, predict_part, write_table
from kfvision.steps.predict_plan import Plan, plan_prediction, table_address
from kfvision.storage import open_store
from kfvision.storage.records import Damaged
from kfvision_pipelines.parameters import as_parameter, as_typed
from release_steps import FORCED, release
from s3_server import upload
from tiny_tasks import untrained

NOW = datetime(2027, 3, 4, 5, 6, 7, tzinfo=UTC)


@pytest.fixture
def planned(trained, photos, tmp_path):
    def plan(model=trained, data=photos, output="out/{time}-%d.parquet", workspace=tmp_path / "ws", **more):
        output = output and f"{tmp_path}/{output.replace('%d', str(len(list(tmp_path.glob('out/*')))))}"
        return Plan.open(plan_prediction(model, str(data), output, str(workspace), **more).store.uri)

    return plan


def run_parts(plan):
    for uri in plan.part_uris(least=1):
        predict_part(*Plan.open_part(uri))


def counts_of(plan):
    batch = write_table(plan).summary["batch"]
    return batch["predicted"], batch["reused"], batch["failed"]


def finished(plan):
    run_parts(plan)
    return counts_of(plan)


def test_night_after_night_the_parts_follow_the_work_and_the_counts_are_the_runs(planned, photos, tmp_path):
    first = planned(parts=3)
    assert first.parts == 3 and finished(first) == (30, 0, 0)

    with patch.object(Predictor, "__init__", side_effect=AssertionError("a quiet night loads no model")):
        quiet = planned(parts=3)
        assert quiet.part_uris() == [] and finished(quiet) == (0, 30, 0)
    assert pq.read_table(quiet.output) == pq.read_table(first.output)

    shutil.copy(photos / "red/500.png", photos / "copy.png")
    (photos / "broken.png").write_bytes(b"no picture")
    write_shapes(photos, 1, first_seed=600)
    busy = planned(parts=9, overrides=["data.max_bad=0.1"])
    run_parts(busy)
    write_shapes(photos, 1, first_seed=700)  # too late for the parts
    assert busy.parts == 5 and counts_of(busy) == (6, 31, 1) == counts_of(busy)
    rows = pq.read_table(busy.output).to_pylist()
    assert [row["path"] for row in rows] == sorted(str(path.relative_to(photos)) for path in photos.rglob("*.png"))
    assert len(list((tmp_path / "out").iterdir())) == 3

    assert collect(str(tmp_path / "ws"), 0, False, []).freed["plans"] and not list(tmp_path.glob("ws/plans/*/*"))


@pytest.mark.parametrize("step", ["predict_part", "predict"])
def test_a_step_that_is_lost_after_its_work_leaves_the_counts_true(planned, photos, step):
    finished(planned())
    write_shapes(photos, 2, first_seed=600)
    plan, real = planned(parts=2), getattr(predict, step)

    def lost(*arguments):
        real(*arguments)
        raise KeyboardInterrupt

    with patch.object(predict, step, lost), pytest.raises(KeyboardInterrupt):
        finished(plan)
    assert finished(plan) == (6, 30, 0)  # nor does its own table stand in its way


def test_a_table_is_replaced_only_on_request(planned, tmp_path):
    slow = planned(output="table.csv")
    (tmp_path / "table.csv").write_text("another run's")
    for attempt in (lambda: finished(slow), lambda: finished(slow), lambda: planned(output="table.csv")):
        with pytest.raises(InputError, match=r"table\.csv exists\. .* set if_exists to replace"):
            attempt()
    assert (tmp_path / "table.csv").read_text() == "another run's"
    finished(planned(output="table.csv", if_exists="replace"))
    assert len((tmp_path / "table.csv").read_text().splitlines()) == 31


@given(st.lists(st.sampled_from(["a b", "$$", "{{x}}", "python3", "%7B", "{0}", "é", "/kfp-workspace"]), max_size=4))
@settings(max_examples=40, derandomize=True, deadline=None)
def test_an_output_keeps_its_text_and_gets_the_runs_time(pieces):
    folder = f"/absent/x{''.join(pieces)}"
    assert table_address(as_parameter(f"{folder}/"), "fail", NOW) == f"{folder}/2027-03-04T050607Z.parquet"
    named = as_parameter(folder + "/day={date}/{yesterday}.csv")
    assert table_address(named, "fail", NOW) == f"{folder}/day=2027-03-04/2027-03-03.csv"


def test_the_data_may_be_yesterdays_folder(planned, photos, tmp_path):
    photos.rename(tmp_path / "2027-03-03")
    with patch.object(predict_plan, "datetime", SimpleNamespace(now=lambda _: NOW)):
        plan = planned(data=tmp_path / "{yesterday}")
    assert finished(plan) == (30, 0, 0)  # on another day


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"output": "table.xlsx"}, r"ends in \.parquet.* end it with a /"),
        ({"output": ""}, "output is empty"),
        ({"output": "photos/red/500.png/table.csv"}, "could not be written"),
        ({"if_exists": "yes"}, "Give fail or replace"),
        ({"drift_level": 5.0}, "rate of false alarms"),
        ({"parts": -1}, "parts is -1"),
        ({"gpus_per_part": 8}, "raise parts"),
        ({"data": "/absent"}, "does not exist"),
        ({"model": ""}, "model is empty"),
        ({"model": "models:/pets@champion"}, "has no registry"),
        ({"overrides": ["train.epochs=1"]}, "Set only data.max_bad"),
        ({"boxes": "boxes.json"}, "takes no boxes"),
    ],
)
def test_bad_input_ends_the_first_step(planned, tmp_path, given, expected):
    with pytest.raises(InputError, match=expected):
        planned(**given)
    assert not (tmp_path / "ws/plans").exists()


def test_only_the_outputs_of_the_first_step_are_taken(planned):
    plan = planned(parts=2)
    for uri in (plan.store.uri, plan.store.uri_of("part-2"), "/absent/part-0"):
        with pytest.raises(InputError, match="not a part"):
            Plan.open_part(uri)
    with pytest.raises(InputError, match="not the plan"):
        Plan.open(plan.part_uris()[0])


def test_a_promotion_during_the_run_changes_nothing(planned, new_dataset, photos, tmp_path):
    dataset = new_dataset()
    workspace = dataset.workspace.store.uri
    release(dataset, "pets", *FORCED)
    plan = planned("models:/pets@champion", workspace=workspace, parts=2)
    predict_part(plan, 0)
    with connect(dataset.workspace) as client:  # a step that asked for the alias would now fail
        client.delete_registered_model_alias("pets", "champion")
    predict_part(plan, 1)
    assert plan.model == "models:/pets/1" and counts_of(plan) == (30, 0, 0)
    assert check_drift(plan).summary["drift"]["samples"] == 30


def test_data_workspace_and_tables_may_all_be_in_a_bucket(trained, photos, s3_root):
    data, output = upload(photos, f"{s3_root}/it's 100% new"), f"{s3_root}/tables/"
    plan = plan_prediction(trained, data, output, f"{s3_root}/ws", parts=2)
    assert finished(plan) == (30, 0, 0)
    assert [output + one.key for one in open_store(output).walk()] == [plan.output]
    with pytest.raises(InputError, match="exists"):
        plan_prediction(trained, data, plan.output, f"{s3_root}/ws")
    with pytest.raises(InputError, match="no-such-bucket"):
        plan_prediction(trained, data, "s3://no-such-bucket/", f"{s3_root}/ws")


def test_an_archive_is_indexed_once(planned, photos, tmp_path):
    archive = shutil.make_archive(str(tmp_path / "photos"), "gztar", photos)
    with patch.object(archives, "_write_index", wraps=archives._write_index) as indexing:
        plan = planned(data=archive, parts=2)
        assert indexing.call_count == 1 and finished(plan) == (30, 0, 0) and indexing.call_count == 1


def test_boxes_are_checked_first_and_a_detector_meets_each_file_once(planned, tmp_path):
    photos = write_shapes(tmp_path / "few", 1)
    untrained("keypoints", tmp_path / "keypoints")
    file = tmp_path / "boxes.json"
    model, boxes = str(tmp_path / "keypoints"), {f"{name}/0.png": [[4, 4, 40, 40]] for name in ("red", "green")}
    file.write_text(json.dumps(boxes))
    with pytest.raises(InputError, match=r"no entries for .*blue/0\.png"):
        planned(model, photos, boxes=str(file))
    for blue, expected in (([], (3, 0, 0)), ([[2, 2, 30, 30]], (1, 2, 0))):
        file.write_text(json.dumps(boxes | {"blue/0.png": blue}))
        plan = planned(model, photos, boxes=str(file), parts=9)
        assert plan.parts == expected[0] and finished(plan) == expected

    untrained("detect", tmp_path / "detect")
    with patch.object(Predictor, "predict", autospec=True, side_effect=Predictor.predict) as detecting:
        plan = planned(model, photos, detector=str(tmp_path / "detect"), parts=2)
        assert plan.parts == 1 and sum(finished(plan)) == detecting.call_count == 3


def test_a_model_without_a_reference_gets_a_page_that_says_so_and_a_damaged_one_fails(planned, trained, tmp_path):
    model = shutil.copytree(trained, tmp_path / "imported")
    (model / "reference.parquet").write_bytes(b"damaged")
    with pytest.raises(Damaged):
        check_drift(planned(str(model)))
    (model / "reference.parquet").unlink()
    for plan, cause in ((planned(str(model)), "has no reference"), (planned(drift_level=0), "drift_level is 0")):
        result = check_drift(plan)
        assert result.summary == {"drift": None}
        assert re.search(f"Drift was not checked.*{cause}", Path(result.uri).read_text(), re.DOTALL)


@pytest.mark.parametrize(("pipeline", "step"), [("kfvision", "prepare"), ("kfvision-predict", "predict-part")])
def test_the_watchdog_knows_both_pipelines_and_names_the_step_of_their_loops(pipeline, step):
    name = "run(0).root(0).for-loop-1.for-loop-1-iterations(0:0).iteration-item-driver(0)"
    status = {"nodes": {"a": {"id": "a", "type": "Pod", "name": name, "startedAt": NOW.isoformat()}}}
    of_kfp = {"templates": [{"container": {"args": ["--pipeline_name", pipeline]}}]}
    typed = {"parameters": [{"name": "output", "value": "/a$$b/"}]}
    for spec in (of_kfp, {"workflowTemplateRef": {"name": pipeline}}):
        run = {"spec": spec | {"arguments": typed}, "status": status}
        assert workflows.is_ours(run) and [one.step for one in workflows.tries(run)] == [step]
        assert as_typed(run, output="/a$b/") == ["/a$$b/"]
    assert not workflows.is_ours({"spec": {"workflowTemplateRef": {"name": f"{pipeline}-mine"}}})
