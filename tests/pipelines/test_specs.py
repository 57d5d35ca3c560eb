import shlex
import sys

import yaml
from kfp import compiler, components, dsl, local

from helpers import REPOSITORY
from kfvision.data.prepared.manifest import Dataset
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


def test_steps_load_alone_into_another_pipeline_and_print_plain_lines(shapes, tmp_path, capsys, monkeypatch):
    step = {path.stem: components.load_component_from_file(path) for path in REPOSITORY.glob("components/specs/*")}
    assert step.keys() == {"snapshot", "prepare", "commit", "train", "evaluate", "gate", "register", "cleanup", "sync"}

    @dsl.pipeline
    def only_prepare(data: str) -> str:
        listed = step["snapshot"](data=data, overrides="data.size=32 model.name=test_resnet model.pretrained=false")
        with dsl.ParallelFor(listed.outputs["Output"]) as part:
            prepared = step["prepare"](part=part)
        return step["commit"](snapshot=listed.outputs["snapshot"]).after(prepared).output

    compiler.Compiler().compile(only_prepare, str(tmp_path / "theirs.yaml"))
    monkeypatch.setenv("KFVISION_WORKSPACE", str(tmp_path / "ws"))
    monkeypatch.setattr("sys.executable", shlex.quote(sys.executable))
    local.init(local.SubprocessRunner(use_venv=False), pipeline_root=str(tmp_path / "outputs"))
    dataset = components.load_component_from_file(tmp_path / "theirs.yaml")(data=str(shapes)).output
    assert sum(Dataset.open(dataset).split_sizes.values()) == 120
    assert "Preparing: 120/120" in capsys.readouterr().out
