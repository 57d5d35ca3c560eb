"""Two real versions: compared, listed, described, and read as a user's own step would."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors.torch import load
from typer.testing import CliRunner

from helpers import REPOSITORY, SMALL_NET, prepared, tiny_task, write_shapes
from kfvision import api
from kfvision.errors import InputError
from kfvision.gc.collect import collect
from kfvision.inference import predictor
from kfvision.inference.bundle import Bundle
from kfvision.inference.scoring import read_scores, score_test_split
from kfvision.inference.weights import write_bundle
from kfvision.registry.client import connect
from kfvision.registry.overrule import rollback
from kfvision.steps.versions import compare, models
from kfvision.storage import open_store
from kfvision.storage.records import write_table
from kfvision.tasks.classify.task import Classify
from kfvision.workspace import Workspace
from kfvision_pipelines.cli import summary
from kfvision_pipelines.cli.main import app
from release_steps import FORCED, GOOD, run_steps
from tiny_tasks import TINY_TASKS, untrained

FIRST, SECOND = "models:/pets/1", "models:/pets/2"
SECOND_RECIPE = SMALL_NET, *GOOD, "data.test_share=0.4", "decide.precision=0.6", "log.every_steps=3"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("side by side")


@pytest.fixture(scope="module")
def workspace(home):
    return str(home / "ws")


@pytest.fixture(scope="module")
def runs(shapes, home, workspace):
    """The second has more data, and some of the first's training pictures in its test split."""
    data = shutil.copytree(shapes, home / "data")
    first = run_steps(tiny_task(SMALL_NET, *FORCED, name="pets"), data, workspace)
    write_shapes(data, 10, first_seed=100)
    return first, run_steps(tiny_task(*SECOND_RECIPE, name="pets"), data, workspace)


def from_the_docs(name):
    blocks, names = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/comparing.md").read_text(), re.DOTALL), {}
    exec(next(block for block in blocks if f"def {name}(" in block), names)
    return names[name]


def test_it_gives_the_gates_figures_from_stored_scores_and_they_are_those_of_the_tables(runs, workspace, monkeypatch):
    monkeypatch.setattr(predictor, "Predictor", None)
    result = compare(FIRST, "models:/pets@champion", workspace).summary
    comparison, gates = result["comparison"], runs[1]["gate"]["comparison"]
    assert comparison.items() >= gates.items() and comparison["outcome"] == "better"
    assert comparison["changes"]["added"] == 30 and comparison["changes"].items() >= runs[1]["gate"]["changes"].items()
    assert result["recipe_changes"] == {
        "data.test_share": {"first": 0.2, "second": 0.4},
        "train.epochs": {"first": 3, "second": 10},
        "train.max_steps": {"first": 1, "second": None},
    }
    first, second = (pq.read_table(comparison[side]["scores"]).to_pandas() for side in ("first", "second"))
    both = first.merge(second, on="key").query("is_unseen_x and is_unseen_y")
    assert (comparison["samples"], comparison["trained_on"]) == (len(both), len(first) - len(both))
    assert comparison["trained_on"] and comparison["gain"]["value"] == pytest.approx(
        both.top1_y.mean() - both.top1_x.mean()
    )

    back = compare(SECOND, FIRST, workspace).summary["comparison"]
    assert (back["outcome"], back["samples"], back["changes"]["removed"]) == ("worse", len(both), 30)
    assert back["gain"]["high"] == pytest.approx(-comparison["gain"]["low"], abs=0.03)


def test_on_a_folder_it_leaves_out_what_either_trained_on(runs, home, workspace, tmp_path):
    new = write_shapes(tmp_path / "new", 8, first_seed=300)
    shutil.copytree(home / "data/red", new / "crimson")
    overrides = {"gate.metric": "macro_recall", "data.merge_classes": {"crimson": "red"}}
    comparison = compare(FIRST, SECOND, workspace, str(new), overrides).summary["comparison"]
    assert comparison["samples"] + comparison["trained_on"] == 24 + 50 and comparison["metric"] == "macro_recall"
    assert comparison["trained_on"] >= max(one["dataset"]["class_splits"]["red"]["train"] for one in runs)
    alone = api.evaluate(FIRST, data=new, workspace=workspace, overrides={"data.drop_classes": ["crimson"]})
    assert comparison["classes"]["blue"]["champion"] == alone.per_class["blue"]["recall"]


def test_it_is_plain_where_they_cannot_be_compared(runs, workspace, tmp_path, monkeypatch):
    def reason(*arguments):
        comparison = compare(*arguments).summary["comparison"]
        assert (comparison["outcome"], comparison["samples"]) == ("not_compared", 0) and "gain" not in comparison
        return comparison["reason"], comparison["changes"]

    recipe, no_keys = TINY_TASKS["detect"].task().recipe.model_dump(mode="json"), np.zeros((0, 32), np.uint8)
    write_bundle(open_store(str(tmp_path / "detector")), {}, recipe, ["a"], no_keys, {})
    assert "the second's is 'detect'" in reason(FIRST, str(tmp_path / "detector"), workspace)[0]
    trained = Bundle(open_store(runs[0]["training"]["bundle"]))
    weights = load(trained.read_weights_file())
    write_bundle(
        open_store(str(tmp_path / "other")), weights, trained.recipe, ["x", "y", "z"], no_keys, {"imported": {}}
    )
    for data in (None, str(tmp_path)):
        assert reason(str(tmp_path / "other"), SECOND, workspace, data)[0].startswith("They have no class in common")
    for override in ("train.epochs=1", "data.format=folders", "gate.metric=ap"):
        with pytest.raises(InputError, match=override.partition("=")[0]):
            compare(FIRST, SECOND, workspace, None, [override])
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{workspace}/mlflow/mlflow.db")
    why, changes = reason(FIRST, SECOND, str(tmp_path / "laptop"))
    assert "dataset of neither" in why and changes["added"] == 30


def test_the_commands_the_report_and_the_closing_text_tell_the_same(runs, home, workspace):
    first, second = runs
    listed = models("pets", workspace).summary["models"]
    assert [one["metrics"] for one in listed] == [first["metrics"], second["metrics"]]
    assert (listed[1]["threshold"], listed[1]["precision"]) == (second["decision"]["threshold"], 0.6)
    said = CliRunner().invoke(app, ["compare", FIRST, SECOND, "--workspace", workspace], catch_exceptions=False).stdout
    assert (
        "The second is better" in said and re.search(r"train.max_steps +1 +null", said) and "30 samples added" in said
    )

    labels = pq.read_table(first["scores"])["label"].to_pandas()
    assert first["baseline"]["top1"] == pytest.approx(labels.value_counts(normalize=True).max())
    assert min(one["recall"] for one in first["per_class"].values()) == 0
    page, closing = Path(first["report"]).read_text(), summary.closing(first, [])
    assert "Promoted, with a warning" in page and first["warnings"][0] in closing
    assert first["actions"] and all(one["title"] in page and one["text"] in closing for one in first["actions"])
    assert "<code>train.max_steps</code></td><td>1</td><td>null" in Path(second["report"]).read_text()
    assert second["decision"]["note"] in summary.closing(second, [])

    again = run_steps(tiny_task(*SECOND_RECIPE, name="pets"), home / "data", workspace)
    assert all(again[part] == second[part] for part in ("actions", "warnings", "baseline", "report"))
    assert not collect(workspace, 14, dry_run=True).doubts


def test_mlflow_states_the_verdict_after_a_rollback_too_and_keeps_what_a_person_wrote(runs, workspace, tmp_path):
    copy = str(shutil.copytree(workspace, tmp_path / "ws"))
    with connect(Workspace.create(copy)) as client:
        one, two = (client.get_model_version("pets", number) for number in "12")
        assert runs[1]["gate"]["reason"] in two.description and runs[0]["warnings"][0] in one.description
        client.update_model_version("pets", "2", f"{two.description}\n\nFor the night shift.")
        client.update_run(one.run_id, name="my first")
        rollback("pets", copy, by="ops", reason="too slow")
        one, two = (client.get_model_version("pets", number) for number in "12")
        assert [client.get_run(each.run_id).info.run_name for each in (one, two)] == ["my first", "pets version 2"]
    assert re.fullmatch(r"Rolled back by ops on [\d-]{10}: too slow\..*\n\nFor the night shift\.", two.description)
    assert one.description.startswith("Made the champion again when version 2 was rolled back.")


def test_the_docs_example_lists_the_mistakes_and_older_scores_still_open(runs, tmp_path):
    first = runs[0]
    mistakes = from_the_docs("mistakes")(first["scores"])
    assert len(mistakes) == round((1 - first["metrics"]["top1"]) * first["evaluation"]["samples"]) > 0
    assert all(path.startswith(f"{label}/") and label != guess for path, label, guess in mistakes)
    older = open_store(str(shutil.copytree(Path(first["scores"]).parent, tmp_path / "older")))
    table = pq.read_table(first["scores"]).drop_columns(["label_json", "sample_group", "is_unseen"])
    write_table(older, "scores.parquet", "scores", table)
    assert len(read_scores(older).unseen) == first["evaluation"]["samples"]


def test_the_docs_example_counts_a_detectors_boxes(tmp_path):
    tiny = TINY_TASKS["detect"]
    dataset = prepared(tiny.task(), tiny.write(tmp_path / "data"), tmp_path / "ws")[0]
    scores = score_test_split(untrained("detect", tmp_path / "bundle"), dataset, "").uri_of("scores.parquet")
    expected = {one.path: (20, len(one.label["objects"])) for one in dataset.test_originals()}
    assert {path: tuple(counts) for path, *counts in from_the_docs("counts")(scores, 0)} == expected
    assert json.loads(pq.read_table(scores)["label_json"][0].as_py()) == next(dataset.test_originals()).label


@pytest.mark.faults
def test_through_a_server_the_report_has_the_champions_settings_and_the_list_both_versions(
    shapes, tmp_path, mlflow_server, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server)
    for seed in (0, 7):
        result = run_steps(tiny_task(SMALL_NET, *FORCED, f"train.seed={seed}", name="listed"), shapes, tmp_path / "ws")
    assert "<code>train.seed</code></td><td>0</td><td>7" in Path(result["report"]).read_text()
    with connect(Workspace.create(str(tmp_path / "ws"))) as client:
        client.delete_model_version_tag("listed", "2", "kfvision.metrics")
        assert client.get_model_version("listed", "2").description.startswith("Promoted by the gate.")
    listed = models("listed", str(tmp_path / "laptop")).summary["models"]
    assert [one["state"] for one in listed] == ["replaced", "champion"] and listed[1]["metrics"] == result["metrics"]


def test_a_new_threshold_reaches_the_report_in_mlflow_and_the_evidence_stays(runs, home, workspace):
    def report_in_mlflow():
        (page,) = (path for path in Path(workspace).glob("mlflow/**/report.html") if "version 2<" in path.read_text())
        return page.read_text()

    for precision in (0.999, 0.6):
        result = run_steps(
            tiny_task(*SECOND_RECIPE, f"decide.precision={precision}", name="pets"), home / "data", workspace
        )
        assert result["gate"]["reused"] and Path(result["report"]).read_text() == report_in_mlflow()
        assert "Against the champion" in report_in_mlflow() and result["decision"]["note"] in report_in_mlflow()
    assert api.compare(FIRST, SECOND, workspace=workspace).comparison.outcome == "better"
    assert [one.precision for one in api.models("pets", workspace=workspace).models if one.version == 2] == [0.6]


def test_a_fault_in_the_advice_does_not_cut_a_registration_short(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(Classify, "baseline", lambda *_: 1 / 0)
    result = run_steps(tiny_task(SMALL_NET, *FORCED), shapes, tmp_path)
    assert result["baseline"] is None and "Promoted" in Path(result["report"]).read_text()
    assert api.models(workspace=tmp_path).models[0]["outcome"] == "promoted"
