"""The component of each command that works with a trained model, through KFP's own executor in this process."""

import json
from pathlib import Path

import pytest
from kfp.dsl.executor import Executor
from PIL import Image, ImageFilter

from helpers import write_shapes
from kfvision_pipelines import runtime
from kfvision_pipelines.components import COMPONENTS
from kfvision_pipelines.parameters import as_parameter


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(runtime, "tune_garbage_collector", lambda: None)

    def run_component(name, /, **given):
        """Gives its Output, and for each artifact the file's text or else the metrics."""
        spec, folder = COMPONENTS[name].component_spec, tmp_path / "outputs" / name
        values = {"workspace": tmp_path / "python3 ws"} | given
        values = {key: one if type(one) in (int, float) else as_parameter(str(one)) for key, one in values.items()}
        types = {
            key: {"schemaTitle": one.type.partition("@")[0]} for key, one in spec.outputs.items() if "@" in one.type
        }
        artifacts = {key: {"artifacts": [{"name": key, "type": types[key], "uri": str(folder / key)}]} for key in types}
        parameters = {key: {"outputFile": str(folder / key)} for key in spec.outputs.keys() - types.keys()}
        outputs = {"outputFile": str(folder / "all.json"), "artifacts": artifacts, "parameters": parameters}
        Executor({"inputs": {"parameterValues": values}, "outputs": outputs}, COMPONENTS[name]).execute()
        written = json.loads((folder / "all.json").read_text())
        shown = {key: one["artifacts"][0]["metadata"] for key, one in written["artifacts"].items()}
        shown = {key: metrics or (folder / key).read_text() for key, metrics in shown.items()}
        return written.get("parameterValues", {}).get("Output"), shown

    return run_component


def test_predict_gives_the_table_and_overwrites_none(run, trained, photos, tmp_path, capsys):
    given = {"model": trained, "data": photos, "output": tmp_path / "table.csv"}
    assert run("predict", **given) == (str(given["output"]), {"counts": {"predicted": 30, "reused": 0, "failed": 0}})
    with pytest.raises(SystemExit, match="2"):
        run("predict", **given)
    assert "set if_exists to replace" in capsys.readouterr().err
    _, shown = run("predict", **given, if_exists="replace", overrides="data.exclude=[red]")
    assert shown["counts"]["reused"] == 20 == len(given["output"].read_text().splitlines()) - 1


def test_drift_gives_its_answer_and_shows_its_page(run, trained, photos):
    assert run("drift", model=trained, data=photos, level=0.01)[0] is False
    for file in photos.rglob("*.png"):
        Image.open(file).filter(ImageFilter.GaussianBlur(4)).save(file)
    has_drifted, shown = run("drift", model=trained, data=photos, level=0.01)
    found = json.loads(shown["result"])["drift"]
    assert has_drifted is True and shown["metrics"] == {"drifted": 1, "p_value": found["p_value"], "samples": 30}
    assert found["level"] == 0.01 and shown["page"] == Path(found["page"]).read_text()


def test_review_lists_a_misplaced_picture(run, trained, photos):
    (photos / "red/500.png").rename(photos / "blue/red.png")
    _, shown = run("review", model=trained, data=photos, count=3)
    suspects = json.loads(shown["result"])["review"]["suspects"]
    assert len(suspects) == 3 and suspects[0]["path"] == "blue/red.png" and "blue/red.png" in shown["page"]


def test_suggest_gives_the_file_for_the_tool(run, trained, photos, tmp_path):
    file, shown = run("suggest", model=trained, data=photos, count=4, output=tmp_path / "{date}.json", url="/files")
    chosen = json.loads(shown["result"])["suggestions"]
    assert Path(file).stem.replace("-", "").isdecimal() and "/files/" in Path(file).read_text()
    assert len(json.loads(Path(file).read_text())) == len(chosen) == 4 and chosen[0]["path"] in shown["page"]


def test_models_and_compare_give_their_json(run, trained, tmp_path, capsys):
    assert json.loads(run("models")[1]["result"]) == {"models": []}
    with pytest.raises(SystemExit, match="2"):
        run("models", name=" pets ")
    assert "models:/pets cannot be found" in capsys.readouterr().err
    assert run("compare", first=trained, second=trained)[0] == "not_compared"  # this workspace lacks their dataset
    outcome, shown = run("compare", first=trained, second=trained, data=write_shapes(tmp_path / "new", 4, 900))
    comparison = json.loads(shown["result"])["comparison"]
    assert (comparison["outcome"], comparison["samples"]) == (outcome, 12)
