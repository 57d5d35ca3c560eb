import runpy

import pytest

from helpers import REPOSITORY
from kfvision.errors import InputError
from kfvision.recipe.settings import builtin_recipes, split_overrides
from kfvision.tasks import load_task

CLEAN = "# für Tests\nextends: classify\ntrain:\n  epochs: 10\noptimizer:\n  lr: 0.001\n"


def load(tmp_path, content, *overrides):
    (tmp_path / "pets.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return load_task(str(tmp_path / "pets.yaml"), overrides).recipe


def test_later_layers_win_key_by_key(tmp_path):
    (tmp_path / "bases").mkdir()
    (tmp_path / "bases/base.yaml").write_text("extends: classify-small\nname: base\ntrain: {epochs: 7, seed: 3}")
    recipe = load(tmp_path, "extends: bases/base.yaml\ntrain:\n  seed: 4", "optimizer.lr=3e-4", "model.mean=[0, 0, 1]")
    assert (recipe.train.epochs, recipe.train.seed, recipe.train.batch_size) == (7, 4, 32)
    assert (recipe.name, recipe.optimizer.lr, recipe.model.mean) == ("pets", 0.0003, (0, 0, 1))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("0.001", "1e-3"),
        CLEAN.replace("10", "010"),
        CLEAN.replace("10", "'10'"),
        CLEAN.replace(" ", "\xa0"),
        CLEAN.replace("\n", " \t\n"),
        "---\n" + CLEAN + "gate:\n  # policy: always\n",
        CLEAN.replace("train:\n  epochs", "train.epochs"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, content):
    assert load(tmp_path, content) == load(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("extends: classify\ntrain:\n  epoch: 3", "'train.epoch' is not a recipe key. Did you mean 'train.epochs'?"),
        ("extends: classify\ntrian:\n  seed: 3", "Did you mean 'train.seed'?"),
        ("extends: classify\ntrain:\n  lr: 3", "Did you mean 'optimizer.lr'?"),
        ("extend: classify", "Did you mean 'extends'?"),
        ("extends: clasify", "Did you mean 'classify'?"),
        ("extends: classify\ntrain: 3", "'train' is a section"),
        (
            "extends: classify\ntrain:\n  batch_size: true",
            "'train.batch_size' is 'true', but it must be a whole number",
        ),
        ("extends: classify\ntrain:\n  batch_size: 1.5", "must be a whole number"),
        ("extends: classify\ntrain:\n  epochs: [1]", "must be a number"),
        ("extends: classify\ntrain:\n  epochs:", "'train.epochs' is empty"),
        ("extends: classify\noptimizer:\n  lr: 0,01", "written like 0.5"),
        ("extends: classify\noptimizer:\n  lr: nan", "finite"),
        ("extends: classify\ndata:\n  loader: pil", "'auto', 'dali' or 'torch'"),
        ("extends: classify\nname: a/b", "a model's name has"),
        ("extends: classify\ntrain:\n  seed: 1\ntrain:\n  epochs: 2", "line 4: 'train' is given twice"),
        ("extends: classify\ntrain:\n\tseed: 1", "Indent with spaces"),
        ("extends: pets.yaml", "extends itself"),
        ("task: classify", "'model.name' is missing"),
        ("task: segment", "one of: classify"),
        ("", "holds no 'key: value' lines"),
        (b"\x89PNG\r\n\x1a\n\0\0", "line 1, is not UTF-8"),
        (
            "extends: classify\nmodel.options.who: kočka".encode("cp1250"),
            "line 2, is not UTF-8 text. Save it as UTF-8.",
        ),
        (CLEAN.encode("utf-32"), "line 1, holds zero bytes"),
        ('extends: "\\UFFFFFFFF"', "not YAML text"),
        (f"extends: classify\nmodel.freeze: [&a {'x' * 20_000}{', *a' * 900}]", "aliases repeat more"),
        (f"extends: classify\nmodel.options.a: [&a {{? {'x' * 20_000} : 1}}{', *a' * 900}]", "aliases repeat more"),
        (f"extends: classify\n? {'x' * 20_000}\n: {{a: 1, b: 2}}", "too long for a recipe key"),
        ("extends: classify\nmodel.options" + ".a" * 490 + ": 1", "too long for a recipe key"),
        ("extends: classify\nmodel.options.a: " + "[" * 300 + "]" * 300, "more than 32 levels deep"),
        ("#" * 2**21, "larger than a recipe may be"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "10,000 values"),
        ("a: &a [*a]", "not YAML text"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_wrong_recipe_is_named_with_its_cause(tmp_path, content, expected):
    with pytest.raises(InputError, match=r"pets\.yaml") as error:
        load(tmp_path, content)
    assert expected in str(error.value)


def test_every_fault_is_listed_at_once_with_its_origin(tmp_path):
    with pytest.raises(InputError) as error:
        load(tmp_path, "extends: classify\ndata:\n  sise: 3", "train.epochs=many")
    first, second = str(error.value).splitlines()
    assert "pets.yaml: 'data.sise'" in first
    assert second.startswith("-o train.epochs=many: 'train.epochs'")


def test_text_stays_text():
    assert load_task("digits", ["name=007"]).recipe.name == "007"
    assert load_task("digits", name="null").recipe.name == "null"
    assert load_task("digits", ["model.name=a=b #c"]).recipe.model.name == "a=b #c"
    assert split_overrides("a=1  'name=my model'") == ["a=1", "name=my model"]


@pytest.mark.parametrize("name", builtin_recipes())
def test_a_resolved_recipe_reads_back_the_same(tmp_path, name):
    recipe = load_task(name, name="null").recipe
    assert load(tmp_path, recipe.to_yaml()) == recipe


def test_only_keys_that_change_the_result_name_a_training():
    keys = load_task("digits").recipe.result_keys()
    idle = ["name=x", "checkpoint.every_steps=1", "log.every_steps=1", "gate.policy=always", "data.max_bad=1"]
    assert load_task("digits", [*idle, "train.seed=0"]).recipe.result_keys() == keys
    for override in ("train.seed=1", "train.attempt=1", "optimizer.lr=1", "augment.flip=true", "data.size=64"):
        assert load_task("digits", [override]).recipe.result_keys() != keys


def test_the_manuals_keys_are_the_schemas():
    page = runpy.run_path(REPOSITORY / "docs/recipe_keys.py")["page"]()
    assert (REPOSITORY / "docs/recipe-keys.md").read_text().strip() == page, "run `make specs`"


def test_items_of_lists_and_mappings_can_be_set_one_by_one(tmp_path):
    text = "extends: classify\noptimizer:\n  options: {eps: 1e-6, betas: [0.5, 0.9]}\n  groups:\n    - match: fc\n"
    recipe = load(
        tmp_path,
        text,
        "optimizer.groups.0.lr_scale=3",
        "optimizer.options.betas.1=0.99",
        "optimizer.options.amsgrad=on",
    )
    assert recipe.optimizer.options == {"eps": 1e-6, "betas": [0.5, 0.99], "amsgrad": True}
    assert (recipe.optimizer.groups[0].match, recipe.optimizer.groups[0].lr_scale) == (("fc",), 3)
    assert (
        load(tmp_path, recipe.to_yaml()) == recipe
        and load(tmp_path, text, "optimizer.options={}").optimizer.options == {}
    )


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("optimizer.groups.0.lr_scale=2", "'optimizer.groups' has no item '0'"),
        ("optimizer.groups=[{match: fc, lr_scal: 2}]", "'optimizer.groups.0.lr_scal' is not a recipe key"),
        ("optimizer.groups=[{lr_scale: 2}]", "'optimizer.groups.0.match' is missing"),
        ("schedule.milestones=[3, x]", "'schedule.milestones.1' is 'x', but it must be a number"),
        ("schedule.milestones=3", "schedule.name=step and schedule.milestones go together"),
        ("schedule.gamma=0.5", "is for schedule.name=step"),
        ("select.weights=ema", "Set ema.decay"),
        ("model.pretrained=[a]", "true, false, or where the weights are"),
        ("model.mean=[123, 116, 103]", "'model.mean.0' is '123', but it must be less than or equal to 1"),
    ],
)
def test_a_wrong_trainer_key_is_named(override, expected):
    with pytest.raises(InputError, match=expected):
        load_task("digits", [override])


def test_a_key_in_both_spellings_is_given_twice(tmp_path):
    with pytest.raises(InputError, match=r"'train\.epochs' is given twice"):
        load(tmp_path, "extends: digits\ntrain: {epochs: 8}\ntrain.epochs: 3")


def test_names_may_have_vowel_signs(tmp_path):
    (tmp_path / "बिल्ली.yaml").write_text("extends: digits")
    assert load_task(str(tmp_path / "बिल्ली.yaml")).recipe.name == "बिल्ली"


@pytest.mark.parametrize("name", builtin_recipes())
def test_every_builtin_recipe_reads_back_from_its_own_text(name, tmp_path):
    recipe = load_task(name).recipe
    (tmp_path / "saved.yaml").write_text(recipe.to_yaml())
    assert repr(load_task(str(tmp_path / "saved.yaml")).recipe) == repr(recipe)  # 30 == 30.0, but their ids differ


def test_class_names_in_a_saved_recipe_may_have_dots(tmp_path):
    (tmp_path / "saved.yaml").write_text("extends: detect\ndata.category_ids: {Dr. Pepper: 3, 0.5l: 0}")
    assert load_task(str(tmp_path / "saved.yaml")).recipe.data.category_ids == {"Dr. Pepper": 3, "0.5l": 0}


def test_a_saved_recipe_may_have_thousands_of_classes(tmp_path):
    ids = {f"c{number}": number for number in range(5100)}
    assert load(tmp_path, f"extends: detect\ndata.category_ids: {ids}").data.category_ids == ids


def test_aliases_are_read_and_a_flood_of_faults_is_cut_short(tmp_path):
    recipe = load(tmp_path, "extends: classify\nmodel: {freeze: &early [a, b], reset: *early}")
    assert recipe.model.freeze == recipe.model.reset == ("a", "b")
    with pytest.raises(InputError) as error:
        load(tmp_path, "extends: classify\n" + "".join(f"key{number}: 1\n" for number in range(200)))
    assert len(str(error.value).splitlines()) == 50
