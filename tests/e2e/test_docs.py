"""The commands and links of the README and the manual, as they stand there."""

import ast
import os
import re
import shlex
import shutil
import subprocess
from typing import NamedTuple

import pytest
import typer

from helpers import KFVISION, REPOSITORY, free_port, kfvision, options, serving, texture, write_files, write_shapes
from kfvision.modelarts.job import read_hyperparameters
from kfvision.tasks import load_task
from kfvision_pipelines.cli.main import app
from synthetic_boxes import write_scenes
from synthetic_keypoints import write_figures
from synthetic_rooms import write_rooms
from synthetic_tags import write_tagged
from synthetic_videos import write_motions

PAGES = {path.stem: path for path in (REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md")))}
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
PLACEHOLDERS = {
    "RECIPE": "classify-small",
    "NAME": "classify-small",
    "MODEL": "models:/pets@champion",
    "FILE...": "new.jpg",
    "DIR": "photos",
    "SRC": "photos",
    "DST": "copy",
    "URI": "s3://bucket/photos",
    "IMAGE": "kfvision:mine",
}
FOR_A_CLUSTER = "submit", "schedule", "doctor", "deploy", "modelarts"
# These need a bucket, a cluster, or a published data set or checkpoint, so they are only parsed.
NOT_LOCAL = re.compile(rf"s3://|obs://|-(imagenet|coco|kinetics|mp3d)\b|^kfvision (import|{'|'.join(FOR_A_CLUSTER)})")
# The other pages go on with the README's model, these first.
STORY = ["README", "recipes", "faults", "gate"]
WITH_MODELS_OF_THEIR_OWN = [
    "multilabel",
    "detection",
    "pretrained-detectors",
    "keypoints",
    "layout",
    "video",
    "own-code",
    "images",
]
BRIEFLY = options("train.max_steps=2", "train.batch_size=2", "gate.policy=always")


class Shown(NamedTuple):
    line: str
    in_prose: bool  # where a command may be named without all that it needs


def prose(page):
    return BLOCK.sub("", page.read_text())


def shown(program, page):
    """In the page's shell blocks, and then in its code spans."""
    script = "".join(text for language, text in BLOCK.findall(page.read_text()) if language in ("sh", "bash"))
    # A command starts a line or follows another, after any variables; or it follows `docker run ... IMAGE:TAG`.
    start = r"(?:^|[|;&]|^docker run .*:\S+ ) *(?:\w+=\S* +)*"
    for line in re.findall(rf"{start}({program} .*?)(?= +[#|;&]|$)", script.replace("\\\n", ""), re.MULTILINE):
        yield Shown(line, in_prose=False)
    for span in re.findall(r"`([^`]+)`", prose(page)):
        if re.match(rf"{program}\s+[a-z-]", span):
            words = (word.strip("[]") for word in span.split())
            yield Shown(" ".join(PLACEHOLDERS.get(word, word) for word in words), in_prose=True)


def parsed(command):
    """As the command line and the loader of recipes take it, in the current folder. None if it is only named."""
    words, parser = shlex.split(command.line.partition(" > ")[0]), typer.main.get_command(app)
    while hasattr(parser, "commands") and words[1:] and words[1] in parser.commands:
        parser, words = parser.commands[words[1]], words[1:]
    assert not hasattr(parser, "commands") or words[1:] in ([], ["--help"], ["--version"]), "no such command"
    if hasattr(parser, "commands") or "--help" in words:
        return None
    try:
        context = parser.make_context(words[0], words[1:])
    except Exception as error:  # typer does not export its usage errors
        if command.in_prose and re.search("^Missing|requires an argument", error.format_message()):
            return None
        raise
    values = context.params
    if values.get("recipe"):
        recipe, overrides = read_hyperparameters(context.args)  # only `modelarts` takes any
        task = load_task(recipe or values["recipe"], [*overrides, *(values.get("overrides") or ())], values.get("name"))
        if values.get("data", "") is None and not task.recipe.data.example:
            assert command.in_prose, "it needs --data"
            return None
    return context


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The current folder, with each file that a page spells out under its name."""
    for page in PAGES.values():
        for name, text in re.findall(r"```\w+\n# (\S+\.\w+)\n(.*?)```", page.read_text(), re.DOTALL):
            (tmp_path / name).write_text(text)
    (tmp_path / "nets.py").write_text(
        "import timm\n\n"
        "def build(num_classes, width):\n"
        "    return timm.create_model('test_resnet', num_classes=num_classes, stem_width=width)\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(command, id=f"{name}: {command.line}")
        for name, page in PAGES.items()
        for command in dict.fromkeys(shown("kfvision", page))
    ],
)
def test_a_command_is_understood(home, command):
    assert parsed(command) or command.in_prose


def test_the_make_targets_exist():
    targets = set(re.findall(r"^([\w-]+):", (REPOSITORY / "Makefile").read_text(), re.MULTILINE))
    words = {word for page in PAGES.values() for line, _ in shown("make", page) for word in shlex.split(line)[1:]}
    assert {"run", "test"} <= {word for word in words if "=" not in word} <= targets


def test_the_troubleshooting_page_quotes_messages_that_the_source_has():
    files = [*REPOSITORY.glob("components/**/*.py"), *REPOSITORY.glob("pipelines/**/*.py")]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    texts = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    tables = re.findall(r"^\| message \|.*\n((?:\|.*\n)+)", PAGES["troubleshooting"].read_text(), re.MULTILINE)
    quotes = re.findall(r"^\| `([^`]+)`", "".join(tables), re.MULTILINE)
    assert quotes
    assert [quote for quote in quotes if not all(part.strip() in texts for part in quote.split("…"))] == []


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def write_data(home):
    """Under the names that the pages use."""
    write_shapes(home / "photos", 40)
    kinds, photos = ("shoes", "sneakers", "bags", "bags", "misc", "unknown", "test"), sorted(home.glob("photos/*/*"))
    rows = [f"{at // 2},../{photo.relative_to(home)},{kinds[at // 2 % 7]},9.90" for at, photo in enumerate(photos)]
    write_files(home, {"shop/products.csv": "\n".join(["product_id,photo,category,price", *rows]).encode()})
    write_tagged(home / "tagged", 30)
    write_scenes(home / "cells", 30)
    write_scenes(home / "street", 30)
    write_shapes(home / "inbox", 2, first_seed=900)
    write_figures(home / "poses", 30)
    write_rooms(home / "rooms", 30, 96)
    write_motions(home / "clips", 7, count=24, side=48)
    texture(0, 192, 96).save(home / "new.jpg")
    shutil.copy(home / "clips/up/0.mp4", home / "new.mp4")


def local_commands(pages):
    """Each line with its verb: those of the shell blocks in order, then those in prose whose verb no block shows."""
    found = [(command, parsed(command)) for page in pages for command in shown("kfvision", PAGES[page])]
    local = {command: context.info_name for command, context in found if context and not NOT_LOCAL.search(command.line)}
    in_blocks = {line: verb for (line, in_prose), verb in local.items() if not in_prose}
    return in_blocks | {line: verb for (line, _), verb in local.items() if verb not in in_blocks.values()}


def run_all(home, commands, training_options):
    settings = os.environ | {"PATH": f"{KFVISION.parent}{os.pathsep}{os.environ['PATH']}"}
    for line, verb in commands.items():
        if verb in ("ui", "serve"):
            with serving([*shlex.split(line), "--port", port := free_port()], port, "/health", env=settings):
                continue
        if verb in ("run", "train"):
            line += f" {shlex.join(training_options)}"
        if results := sorted(home.glob("kfvision-workspace/trainings/*/result.json"), key=os.path.getmtime):
            line = re.sub(r"\b[0-9a-f]{20}\b", results[-1].parent.name, line)  # an id stands for the last training's
        done = subprocess.run(line, shell=True, env=settings, capture_output=True, text=True)
        assert done.returncode == 0, f"{line}\n{done.stderr}"


@pytest.mark.pretrained
def test_the_local_commands_run(home):
    commands = local_commands([*STORY, *(page for page in PAGES if page not in WITH_MODELS_OF_THEIR_OWN)])
    assert {*commands.values(), *FOR_A_CLUSTER, "import"} == typer.main.get_command(app).commands.keys()
    write_data(home)
    run_all(home, commands, options("data.size=64"))
    assert all((home / name).stat().st_size for name in ("pets.onnx", "mine.yaml", "pipeline.yaml", "copy/red/0.png"))


@pytest.mark.long
@pytest.mark.pretrained
@pytest.mark.parametrize("page", WITH_MODELS_OF_THEIR_OWN)
def test_the_commands_of_a_page_with_a_model_of_its_own_run(home, page):
    write_data(home)
    if page == "keypoints":
        kfvision("run", "detect-small", "--data", "poses", "--name", "people", *BRIEFLY)
    commands = local_commands([page])
    assert "run" in commands.values()
    run_all(home, commands, BRIEFLY)
