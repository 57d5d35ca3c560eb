import ast
import inspect

import yaml
from kfp import components

from helpers import REPOSITORY
from kfvision_pipelines import runtime
from kfvision_pipelines.specs import write_specs


def generated(root):
    paths = [*root.glob("components/specs/*"), *root.glob("pipelines/compiled/*"), *root.glob("charts/*/generated/*")]
    return {path.relative_to(root): path.read_text() for path in paths}


def test_the_committed_yaml_equals_its_source(tmp_path):
    write_specs(tmp_path)
    assert generated(REPOSITORY) == generated(tmp_path), "run `make specs`"


def test_the_pipeline_has_its_fixed_parameters_and_no_cached_step():
    spec, _ = yaml.safe_load_all((REPOSITORY / "pipelines/compiled/pipeline.yaml").read_text())
    parameters = spec["root"]["inputDefinitions"]["parameters"]
    assert parameters.keys() == {"recipe", "data", "workspace", "name", "overrides", "nodes", "gpus_per_node"}
    assert [name for name, parameter in parameters.items() if "defaultValue" not in parameter] == ["data"]
    train = spec["components"]["comp-exit-handler-1"]["dag"]["tasks"]["train"]
    assert int(train["retryPolicy"]["backoffMaxDuration"].removesuffix("s")) > 30 * 24 * 3600  # it is a deadline
    assert "enableCache" not in yaml.safe_dump(spec)


def test_the_predicting_pipeline_needs_three_parameters_and_retries_all_but_its_first_step():
    spec, _ = yaml.safe_load_all((REPOSITORY / "pipelines/compiled/predict.yaml").read_text())
    parameters = spec["root"]["inputDefinitions"]["parameters"]
    assert [name for name, one in parameters.items() if "defaultValue" not in one] == ["data", "model", "output"]
    assert all(one["description"] for one in parameters.values())  # the upload makes the UI's help of them
    tasks = spec["root"]["dag"]["tasks"] | spec["components"]["comp-for-loop-1"]["dag"]["tasks"]
    assert {name for name, task in tasks.items() if "retryPolicy" not in task} == {"plan-prediction", "for-loop-1"}
    assert "enableCache" not in yaml.safe_dump(spec)


def test_each_step_loads_alone_and_passes_its_inputs_to_the_function_of_its_name():
    paths = {path.stem: path for path in REPOSITORY.glob("components/specs/*")}
    released = {"snapshot", "prepare", "commit", "train", "evaluate", "gate", "register", "cleanup", "sync"}
    in_parts = {"plan_prediction", "predict_part", "write_predictions", "check_drift"}
    commands = {"predict", "drift", "review", "suggest", "models", "compare", "deploy"}
    assert paths.keys() == {*released, "commit_and_show", *in_parts, *commands}
    assert list(components.load_component_from_file(paths["commit"]).component_spec.outputs) == ["Output"]
    for name, path in paths.items():
        source = components.load_component_from_file(path).component_spec.implementation.container.command[-1]
        function = ast.parse(source).body[-1]
        _docstring, _import, statement = function.body
        call = statement.value
        assert ast.unparse(call.func) == f"runtime.{name}" and not call.args
        passed = {keyword.arg: keyword.value.id for keyword in call.keywords}
        assert passed == {argument.arg: argument.arg for argument in function.args.args}
        inspect.signature(getattr(runtime, name)).bind(**passed)
