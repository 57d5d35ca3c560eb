"""The manual's worked example, as it stands there."""

import base64
import io
import json
import re
import runpy
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from helpers import REPOSITORY, environment_without_kfvision, kfvision, kfvision_json, start_run, tiny_task
from kfvision import api
from kfvision.errors import InputError
from kfvision.tasks import load_task

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spots")
    for name, text in re.findall(
        r"```\w+\n# (\S+)\n(.*?)```", (REPOSITORY / "docs/own-code.md").read_text(), re.DOTALL
    ):
        (folder / name).write_text(text)
    (folder / "pictures").mkdir()
    lines, random = ["file,x,y"], np.random.RandomState(0)
    for number in range(200):
        image, (x, y) = Image.fromarray(random.randint(60, size=(64, 96, 3), dtype=np.uint8)), random.randint(10, 54, 2)
        if number % 10:  # a tenth have no spot, and so cannot be got right
            ImageDraw.Draw(image).circle((x, y), 4, fill="white")
        image.save(folder / f"pictures/{number}.png")
        lines.append(f"{number}.png,{x},{y}")
    (folder / "pictures/spots.csv").write_text("\n".join(lines))
    return folder


@pytest.fixture(scope="module")
def result(home):
    return kfvision_json("run", "spots.yaml", "--data", "pictures", "-o", "data.test_share=0.25", cwd=home)


def test_a_task_from_outside_is_trained_registered_and_drawn(result):
    assert result["metrics"]["within_4px"] > 0.75 and result["model"] == {
        "name": "spots",
        "version": 1,
        "reused": False,
    }
    pictures = re.findall(r'base64,([^"]+)"><figcaption>.*?<code>(\d+)', Path(result["report"]).read_text())
    assert pictures and all(int(number) % 10 == 0 for _, number in pictures)
    red, green, blue = (
        np.asarray(Image.open(io.BytesIO(base64.b64decode(pictures[0][0])))).astype(int).transpose(2, 0, 1)
    )
    assert (red - green > 150).sum() > 10 and (green - blue > 100).sum() > 10


def test_its_own_keys_are_checked_and_stored_and_enter_the_id_as_they_declare(home, result, monkeypatch):
    monkeypatch.syspath_prepend(home)
    recipe, bundle = str(home / "spots.yaml"), home / result["training"]["bundle"]
    assert json.loads((bundle / "bundle.json").read_text())["recipe"]["heat"] == {"sharpness": 2}
    plain, renamed, sharper = (
        load_task(recipe, overrides).recipe.result_keys() for overrides in ([], ["data.table=b"], ["heat.sharpness=3"])
    )
    assert plain == renamed != sharper
    with pytest.raises(InputError, match=r"Did you mean 'heat\.sharpness'"):
        load_task(recipe, ["heat.sharpnes=3"])
    for key, message in (("data.table", "has no 3"), ("heat.sharpness", r"Set only data\.max_bad, .* or data\.table")):
        with pytest.raises(InputError, match=message):
            api.evaluate(bundle, data=home / "pictures", overrides={key: "3"})


def test_its_model_carries_the_code_and_a_change_to_it_is_noticed(home, result, tmp_path):
    (model,) = home.glob("kfvision-workspace/mlflow/artifacts/*/artifacts/model")
    code = (
        "import sys, json, mlflow, pandas; frame = pandas.DataFrame({'image': [open(sys.argv[2], 'rb').read()]});"
        "print(json.dumps(mlflow.pyfunc.load_model(sys.argv[1]).predict(frame)))"
    )
    python, picture = environment_without_kfvision(tmp_path / "venv"), home / "pictures/1.png"
    served = subprocess.run(
        [python, "-c", code, model, picture], capture_output=True, text=True, cwd=tmp_path, check=True
    )
    (home / "spots.py").write_text((home / "spots.py").read_text() + "# edited\n")
    done = kfvision("predict", model, picture, "--json", cwd=home)
    assert json.loads(done.stdout)["predictions"][0]["spot"] == pytest.approx(json.loads(served.stdout)[0]["spot"])
    assert "The code of spots:Spots has changed" in done.stderr
    assert "cannot be imported" in kfvision("predict", model, picture, status=2, cwd=tmp_path).stderr


@pytest.mark.parametrize("protocol", [api.Task, api.Method, api.ExtraInput, api.Probe])
def test_the_page_names_every_member(protocol):
    named = set(re.findall(r"`(\w+)[`(]", (REPOSITORY / "docs/own-code.md").read_text()))
    assert {name for name in (*vars(protocol), *protocol.__annotations__) if not name.startswith("_")} <= named


def test_it_draws_a_prediction_that_has_no_label(home):
    task = runpy.run_path(str(home / "spots.py"))["Spots"](None)
    picture = task.picture((home / "pictures/0.png").read_bytes(), {"spot": [20, 30]}, None)
    assert picture.getpixel((20, 30)) == (255, 0, 0)


def test_the_source_of_a_users_package_is_part_of_the_id(new_dataset, tmp_path, monkeypatch):
    (tmp_path / "my_nets").mkdir()
    (tmp_path / "my_nets/__init__.py").write_text("from small_net import build")
    monkeypatch.syspath_prepend(tmp_path)
    dataset, ids = new_dataset(), []
    for text in (b"A = 1\n", b"A = 1\r\n", b"A = 2\n"):
        (tmp_path / "my_nets/parts.py").write_bytes(text)
        ids.append(start_run(tiny_task("model.name=my_nets:build"), dataset).job.id)
    assert ids[0] == ids[1] != ids[2]


@pytest.mark.parametrize(
    ("name", "expected"), [("json:JSONDecoder", "no subclass"), ("kfvision.api:Task", "lacks find_files, method")]
)
def test_a_task_that_is_none_is_named(name, expected):
    with pytest.raises(InputError, match=expected):
        load_task("digits", [f"task={name}"])
