"""`kfvision.api` as a notebook uses it."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from helpers import REPOSITORY, SMALL_NET, TINY, kfvision_json, options, wait_for, write_shapes
from kfvision import api
from real_workers import WITH_TESTS

pytestmark = pytest.mark.slow

OVERRIDES = dict(one.split("=") for one in (*TINY, SMALL_NET)) | {"data.example": None, "train.epochs": 10}

IN_A_THREAD = """
import gc, json, logging, os, random, signal, sys, threading, warnings
from concurrent.futures import ThreadPoolExecutor

import mlflow, numpy, PIL.Image, timm, torch  # first, since importing them sets variables of their own
from kfvision import api

torch.set_num_threads(3)


def state():
    loggers = [logging.getLogger(name) for name in ("", "kfvision", "mlflow")]
    return {
        "environment": dict(os.environ), "path": list(sys.path), "folder": os.getcwd(), "gc": gc.get_threshold(),
        "signals": [signal.getsignal(one) for one in (signal.SIGINT, signal.SIGTERM)],
        "streams": [sys.stdout, sys.stderr], "logging": [(one.level, list(one.handlers)) for one in loggers],
        "seeds": [random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()],
        "torch": [torch.get_num_threads(), torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()],
        "mlflow": [mlflow.get_tracking_uri(), mlflow.get_registry_uri(), mlflow.active_run()],
        "pillow": PIL.Image.MAX_IMAGE_PIXELS,
    }


def work(data, overrides):
    result = api.run("digits", data=data, name="shapes", overrides=json.loads(overrides), require_promotion=True)
    with api.load_model("models:/shapes@champion") as model:
        (answer,) = model.predict([f"{data}/red/0.png"])
    scored = api.evaluate(result.training.bundle, data=data)
    return {"result": result.to_dict(), "answer": answer, "scored": scored.evaluation.samples}


before = state()
with ThreadPoolExecutor(1) as thread:
    said = thread.submit(work, *sys.argv[1:]).result()
after = state()
changed = {name: [str(before[name])[:300], str(after[name])[:300]] for name in before if before[name] != after[name]}
if "environment" in changed:
    changed["environment"] = sorted(before["environment"].items() ^ after["environment"].items())
print(json.dumps(said | {"changed": changed}))
"""


def python(folder, *words, **keywords):
    environment = os.environ | {"PYTHONPATH": WITH_TESTS}
    return subprocess.Popen(
        [sys.executable, *map(str, words)], cwd=folder, env=environment, text=True, stdout=subprocess.PIPE, **keywords
    )


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("notebook")


@pytest.fixture(scope="module")
def said(home, shapes):
    """What a run in a thread of a fresh process gave, with its standard error."""
    process = python(home, "-c", IN_A_THREAD, shapes, json.dumps(OVERRIDES), stderr=subprocess.PIPE)
    output, progress = process.communicate()
    assert process.returncode == 0, progress
    return json.loads(output) | {"progress": progress}


def test_the_calls_work_in_a_thread_and_show_their_progress(said):
    assert said["answer"]["label"] == "red" and said["scored"] == 120
    assert re.search(r"^Training: (\d+)/\1\b", said["progress"], re.MULTILINE)


def test_they_change_no_global_state(said):
    assert said["changed"] == {}


def test_a_result_is_the_commands_json(said, home, shapes, monkeypatch):
    monkeypatch.chdir(home)
    monkeypatch.setenv("PYTHONPATH", WITH_TESTS)
    words = "run", "digits", "--data", shapes, "--name", "shapes", *options(*TINY, SMALL_NET, "train.epochs=10")
    result = api.run("digits", data=shapes, name="shapes", overrides=OVERRIDES | {"train.epochs": np.int64(10)})
    assert json.dumps(result.to_dict(), sort_keys=True) == json.dumps(kfvision_json(*words), sort_keys=True)
    assert "gate" in result and "plan_sha256" in result.training and "retrain" not in result
    assert result.training.reused and result.training.id == said["result"]["training"]["id"]
    assert result.model.version == 1 and result.training["plan_sha256"] == said["result"]["training"]["plan_sha256"]
    assert api.train("digits", data=shapes, name="shapes", overrides=OVERRIDES).training == result.training
    assert api.prepare("digits", data=shapes, overrides=OVERRIDES).dataset.classes == ["blue", "green", "red"]


def test_a_model_that_is_not_promoted_raises_if_that_was_required(said, home, shapes, monkeypatch):
    monkeypatch.chdir(home)
    monkeypatch.setattr("kfvision.steps.register.check_package", lambda *_: None)
    overrides = OVERRIDES | {"gate.floors": {"top5": 2}}
    with pytest.raises(api.NotPromoted, match=r"strict version 1 is not the champion.*top5"):
        api.run("digits", data=shapes, name="strict", overrides=overrides, require_promotion=True)


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"overrides": {"train.epoch": 1}}, "overrides: .*Did you mean 'train.epochs'"),
        ({"overrides": {"train.epochs": object()}}, "'train.epochs' is <object"),
        ({"overrides": ["train.epochs=1"]}, "Give a dict"),
        ({"data": ""}, "data is empty"),
        ({"data": Path("missing")}, "missing does not exist"),
        ({"nodes": 0}, "nodes is 0"),
        ({"overrides": {"task": "__main__:Mine"}}, "defined in a notebook"),
    ],
)
def test_bad_input_is_an_exception_and_leaves_nothing(tmp_path, monkeypatch, keywords, expected):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(api.InputError, match=expected):
        api.run("digits", **keywords)
    assert not list(tmp_path.iterdir())


def test_an_import_of_torch_that_was_cut_short_asks_for_a_restart(monkeypatch):
    import torch

    monkeypatch.delitem(sys.modules, torch.__name__)  # Python removes the package, and leaves its modules
    with pytest.raises(api.KfvisionError, match="Restart Python"):
        api.train("digits")


def test_another_default_dtype_is_named(said):
    import torch

    torch.set_default_dtype(torch.float64)
    try:
        with pytest.raises(api.InputError, match="set_default_dtype"):
            api.load_model(said["result"]["training"]["bundle"])
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.faults
def test_an_interrupt_saves_and_the_same_call_goes_on(shapes, tmp_path):
    code = """
import json, signal, sys
from kfvision.api import train

signal.signal(signal.SIGINT, signal.default_int_handler)  # as a kernel does. A background job would ignore it.

def call():
    return train("digits", data=sys.argv[1], overrides=json.loads(sys.argv[2]))

try:
    call()
except KeyboardInterrupt as stop:
    print(stop)
print(call().training.resumed_from_step)
"""
    overrides = OVERRIDES | {"train.epochs": 150}
    process = python(tmp_path, "-c", code, shapes, json.dumps(overrides), start_new_session=True)
    wait_for(lambda: any(json.loads(one.read_text())["step"] for one in tmp_path.glob("*/trainings/*/status.json")))
    os.killpg(process.pid, signal.SIGINT)  # as Jupyter does
    message, resumed_from = process.communicate()[0].splitlines()
    assert "is saved" in message and "the same call goes on" in message and int(resumed_from) > 0


def the_manuals_example(folder):
    page = (REPOSITORY / "docs/python.md").read_text()
    (folder / "notebook.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])


@pytest.mark.pretrained
def test_the_manuals_example_runs(tmp_path):
    from PIL import Image

    the_manuals_example(tmp_path)
    write_shapes(tmp_path / "photos", 40)
    Image.open(write_shapes(tmp_path / "new", 1, first_seed=99) / "green/99.png").save(tmp_path / "new.jpg")
    process = python(tmp_path, "notebook.py")
    scores, verdict, *answers = process.communicate()[0].splitlines()
    assert process.returncode == 0 and scores.startswith("top-1 is ") and verdict.startswith("version 1 was promoted")
    assert len(answers) == 4 and len(set(answers)) == 1 and answers[0].startswith("green ")


@pytest.mark.packaging
@pytest.mark.long
def test_the_manuals_example_passes_mypy_as_a_users_code(tmp_path):
    the_manuals_example(tmp_path)
    wrong = (
        tmp_path / "notebook.py"
    ).read_text() + "result.gate.promotd\nresult.model.version + ''\nmodel.predict([1])\n"
    (tmp_path / "wrong.py").write_text(wrong)
    output = python(tmp_path, "-m", "mypy", "--strict", "notebook.py", "wrong.py").communicate()[0]
    assert re.findall(r"^(\S+?):\d+: error", output, re.MULTILINE) == ["wrong.py"] * 3, output
