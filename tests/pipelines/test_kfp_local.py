"""Whole pipelines under KFP's own local runner, each in a program of its own, as a user would run them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import REPOSITORY, TINY, kfvision_json, options
from kfvision.data.prepared.manifest import Dataset
from kfvision.registry.versions import open_model
from kfvision_pipelines.parameters import escaped

pytestmark = pytest.mark.kfp_local

THE_GRAPH = """
import json, sys
from kfp import local
from kfvision_pipelines.pipeline import build_pipeline

local.init(local.SubprocessRunner(use_venv=False))
build_pipeline()(**json.loads(sys.argv[1]))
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


def test_the_manuals_own_pipeline_registers_a_version(tmp_path):
    (tmp_path / "components").mkdir()
    (tmp_path / "components/specs").symlink_to(REPOSITORY / "components/specs")
    definition, local_run = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/pipeline.md").read_text(), re.DOTALL)
    said = output_of(definition + THROUGH_YAML + local_run, tmp_path)

    assert said.splitlines()[-1] == "models:/digits/1" and "Preparing: 1797/1797" in said
    with open_model("models:/digits/1", str(tmp_path / "kfvision-workspace")) as bundle:
        dataset = Dataset.open(str(tmp_path / "kfvision-workspace/datasets" / bundle.lineage["dataset_id"]))
    assert sum(dataset.split_sizes.values()) == 1797
