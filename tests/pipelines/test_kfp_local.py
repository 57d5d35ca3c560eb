"""Whole pipelines under KFP's own local runner, each in a program of its own, as a user would run them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from helpers import COLOURS, REPOSITORY, TINY, kfvision_json, options, write_shapes
from kfvision.data.prepared.manifest import Dataset
from kfvision.registry.versions import open_model
from kfvision_pipelines.parameters import escaped

pytestmark = pytest.mark.kfp_local

THE_GRAPH = """
import json, sys
from kfp import local
from kfvision_pipelines.pipeline import build_pipeline, build_predict_pipeline

local.init(local.SubprocessRunner(use_venv=False))
parameters = json.loads(sys.argv[1])
(build_predict_pipeline if "model" in parameters else build_pipeline)()(**parameters)
"""
THROUGH_YAML = """
from kfp import compiler

compiler.Compiler().compile(my_pipeline, "mine.yaml")
my_pipeline = components.load_component_from_file("mine.yaml")
"""


def output_of(program, folder, *arguments):
    (folder / "program.py").write_text(program)
    done = subprocess.run([sys.executable, "program.py", *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def leaves(value):
    inner = value.values() if isinstance(value, dict) else value
    return [leaf for one in inner for leaf in leaves(one)] if isinstance(value, dict | list) else [value]


def test_the_graph_and_the_command_give_the_same_ids_and_weights(shapes, tmp_path, monkeypatch):
    workspace = str(tmp_path / "python3 graph")  # kfp.local rewrites that word, so the steps must escape it
    parameters = {"data": str(shapes), "recipe": "digits", "overrides": " ".join(TINY), "gpus_per_node": 0}
    monkeypatch.setenv("KFVISION_WORKSPACE", workspace)
    output_of(THE_GRAPH, tmp_path, json.dumps(escaped(parameters)))
    direct = kfvision_json("run", "digits", "--data", shapes, "--workspace", tmp_path / "command", *options(*TINY))

    with open_model("models:/digits/1", workspace) as bundle:
        assert bundle.lineage["dataset_id"] == direct["dataset"]["id"]
        assert bundle.lineage["training_id"] == direct["training"]["id"]
        assert bundle.weights_sha256 == direct["training"]["weights_sha256"]
    (shown,) = tmp_path.glob("local_outputs/**/preview")
    assert shown.read_bytes() == Path(direct["preview"]).read_bytes()


def test_the_predicting_graph_in_two_parts_gives_the_commands_table(trained, photos, tmp_path):
    parameters = {"model": trained, "data": str(photos), "output": f"{tmp_path}/python3 tables/", "parts": 2}
    parameters["workspace"] = str(tmp_path / "python3 graph")
    said = output_of(THE_GRAPH, tmp_path, json.dumps(escaped(parameters)))
    words = "--data", photos, "--output", tmp_path / "direct.parquet", "--workspace", tmp_path / "command"
    direct = kfvision_json("predict", trained, *words)["batch"]

    (table,) = (tmp_path / "python3 tables").iterdir()
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d{6}Z\.parquet", table.name)
    ours, theirs = (pq.read_table(file) for file in (table, direct.pop("output")))
    assert ours.schema == theirs.schema and len(ours) == 30
    assert leaves(ours.to_pylist()) == pytest.approx(leaves(theirs.to_pylist()), abs=1e-4)  # the batches differ
    by_parts = [int(count) for count in re.findall(r"This part has (\d+) predicted", said)]
    assert len(by_parts) == 2 and all(by_parts) and sum(by_parts) == 30

    written = [json.loads(file.read_text()) for file in tmp_path.glob("local_outputs/**/executor_output.json")]
    shown = {name: one["artifacts"][0] for file in written for name, one in file.get("artifacts", {}).items()}
    assert shown["counts"]["metadata"] == direct == {"predicted": 30, "reused": 0, "failed": 0}
    assert shown["metrics"]["metadata"]["samples"] == 30 and "30 of the 30" in Path(shown["page"]["uri"]).read_text()


@pytest.mark.long
@pytest.mark.parametrize("has_drifted", [False, True])
def test_the_manuals_pipeline_suggests_only_after_a_drift(trained, tmp_path, has_drifted):
    (tmp_path / "components").mkdir()
    (tmp_path / "components/specs").symlink_to(REPOSITORY / "components/specs")
    (definition,) = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/predict-pipeline.md").read_text(), re.DOTALL)
    photos = write_shapes(tmp_path / "photos", 10, 500, {"white": (255, 255, 255)} if has_drifted else COLOURS)
    given = {"model": trained, "data": str(photos), "output": f"{tmp_path}/round.json", "workspace": f"{tmp_path}/ws"}
    local_run = f"from kfp import local\nlocal.init(local.SubprocessRunner(use_venv=False))\nlabel_on_drift(**{given})"
    assert f'"drifted": {json.dumps(has_drifted)}' in output_of(definition + local_run, tmp_path)
    assert (tmp_path / "round.json").exists() == has_drifted


def test_the_manuals_own_pipeline_registers_a_version(tmp_path):
    (tmp_path / "components").mkdir()
    (tmp_path / "components/specs").symlink_to(REPOSITORY / "components/specs")
    definition, local_run = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/pipeline.md").read_text(), re.DOTALL)
    said = output_of(definition + THROUGH_YAML + local_run, tmp_path)

    assert said.splitlines()[-1] == "models:/digits/1" and "Preparing: 1797/1797" in said
    with open_model("models:/digits/1", str(tmp_path / "kfvision-workspace")) as bundle:
        dataset = Dataset.open(str(tmp_path / "kfvision-workspace/datasets" / bundle.lineage["dataset_id"]))
    assert sum(dataset.split_sizes.values()) == 1797
