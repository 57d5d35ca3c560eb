"""The list of versions, and what people read in MLflow's pages."""

import json
import random
import subprocess
import sys
import tarfile

import pytest
from mlflow import MlflowClient

from kfvision.errors import InputError
from kfvision.registry.client import connect
from kfvision.registry.descriptions import with_verdict
from kfvision.registry.overrule import promote
from kfvision.registry.versions import Registry
from kfvision.steps.versions import compare, models
from kfvision.storage import open_store
from kfvision.workspace import Workspace
from stored_workspace import STORED

HELD = {"training": "t", "gate.outcome": "held", "gate.reason": "top1 is 0.5 for macro_f1."}


def test_whatever_a_person_writes_around_our_line_or_into_it_stays():
    dice, pieces = random.Random(0), ["mine", "\n", "\r\n", "  ", "(kfvision 000000)", "Promoted by the gate.", "猫"]
    ours, promoted = with_verdict("", HELD), HELD | {"promoted.by": "ops", "promoted.why": "two\nlines"}
    for _ in range(300):
        before, after = ("x" + "".join(dice.choices(pieces, k=dice.randrange(6))) for _ in range(2))
        written = with_verdict(f"{before}\n{ours}\r\n{after}", promoted)
        assert written.partition("\n\n")[2] == f"{before}\n{after}" and written.startswith("Promoted by ops")
        assert with_verdict(written, promoted) == written
    edited = ours.replace("Held", "Wrongly held")
    assert with_verdict(edited, promoted).endswith(f"\n\n{edited}") and HELD["gate.reason"] in ours


def test_a_description_fits_mlflows_column_and_a_class_name_is_no_markup():
    for length in (0, 4000, 4975, 4990, 5000):
        written = with_verdict("y" * length, HELD | {"gate.reason": "x" * 5000})
        assert len(written) <= 5000 and written.count("y") >= length
    assert r"!\[\](/x) \<b\> \_a\_" in with_verdict("", HELD | {"gate.reason": "![](/x) <b> _a_"})


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Versions with the tags and runs that release 0.1.0 wrote, an imported one, and another tool's."""
    home = tmp_path_factory.mktemp("listing")
    for name in ("workspace.tar.xz", "mlflow-model.tar.xz"):
        with tarfile.open(STORED / "0.1.0" / name) as archive:
            archive.extractall(home, filter="data")
    lineage = json.loads((home / "model/data/bundle/bundle.json").read_text())["lineage"]
    with connect(Workspace(open_store(str(home / "workspace")))) as client:
        experiment = client.create_experiment("renamed since", str(home / "artifacts"))
        for name in ("old", "theirs"):
            client.create_registered_model(name)
        for number in range(1, 6):
            run = client.create_run(experiment, run_name=lineage["training_id"]).info.run_id
            client.log_param(run, "task", "classify")
            for name, value in {"test_macro_f1": 0.5, "test_top1": number / 10, "loss": 9}.items():
                client.log_metric(run, name, value)
            tags = {"training": lineage["training_id"], "dataset": lineage["dataset_id"], "gate.reason": "Because."}
            tags["gate.outcome"] = "promoted" if number < 3 else "rejected"
            tags = {f"kfvision.{key}": value for key, value in tags.items()}
            client.create_model_version("old", (home / "model").as_uri(), "0" * 32 if number == 5 else run, tags)
        client.delete_run(client.get_model_version("old", "3").run_id)
        for name in ("old", "theirs"):
            client.create_model_version(name, (home / "model").as_uri())
        client.set_registered_model_alias("old", "champion", "2")
        run = client.create_run(experiment).info.run_id
        Registry(client, "an import").add_version((home / "model").as_uri(), run, {"training": "i", "imported": "0"})
    return home


def test_older_and_imported_versions_are_listed_with_no_request_for_each_and_foreign_ones_are_not(home, monkeypatch):
    asked, get_run = [], MlflowClient.get_run
    monkeypatch.setattr(MlflowClient, "get_run", lambda client, run: asked.append(run) or get_run(client, run))
    listed = models("", str(home / "workspace")).summary["models"]
    assert [(one["model"], one["state"], one["aliases"], one["metrics"].get("top1")) for one in listed] == [
        ("models:/an import/1", "imported", [], None),
        ("models:/old/1", "replaced", [], 0.1),
        ("models:/old/2", "champion", ["champion"], 0.2),
        ("models:/old/3", "rejected", [], 0.3),
        ("models:/old/4", "rejected", [], 0.4),
        ("models:/old/5", "rejected", [], None),
    ]
    assert list(listed[1]["metrics"]) == ["top1", "macro_f1"] and len(asked) == 2


def test_the_command_loads_no_torch(home):
    code = "import sys; from kfvision_pipelines.cli.main import app; app(standalone_mode=False)\n"
    code += "print('torch' in sys.modules)"
    words = [sys.executable, "-c", code, "models", "old", "--workspace", home / "workspace"]
    lines = subprocess.run(words, capture_output=True, text=True, check=True).stdout.splitlines()
    assert lines[-1] == "False" and lines[3].split()[3:5] == ["champion", "0.2000"]
    assert "Version 2: Promoted by the gate. Because." in lines


def test_a_wrong_name_gets_the_right_ones_and_no_registry_is_made(home, tmp_path):
    for name, expected in {
        "theirs": "Its models are: an import, old",
        "old/1": "the name alone",
        "a' or '": "alone",
    }.items():
        with pytest.raises(InputError, match=expected):
            models(name, str(home / "workspace"))
    assert models("", str(tmp_path)).summary == {"models": []} and not list(tmp_path.iterdir())


def test_an_old_version_is_compared_with_its_bundle_and_is_described_when_it_is_promoted(home):
    workspace = str(home / "workspace")
    bundle = home / "workspace/trainings" / models("old", workspace).summary["models"][0]["training"] / "bundle"
    result = compare("models:/old@champion", str(bundle), workspace).summary
    comparison = result["comparison"]
    assert (result["recipe_changes"], comparison["first"]["model"]) == ({}, "models:/old/2")
    assert comparison["samples"] > 0 and comparison["gain"]["value"] == 0 and comparison["outcome"] == "undecided"
    try:
        promote("models:/old/4", workspace, "ops", "it is fine")
    finally:
        with connect(Workspace(open_store(workspace))) as client:
            client.set_registered_model_alias("old", "champion", "2")
            version = client.get_model_version("old", "4")
            for key in [key for key in version.tags if key.startswith("kfvision.promoted")]:
                client.delete_model_version_tag("old", "4", key)
            name = client.get_run(version.run_id).info.run_name
    assert "it is fine. Before that: Not promoted" in version.description and name == "old version 4"
