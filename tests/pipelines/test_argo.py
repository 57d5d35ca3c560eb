import pytest
import yaml
from kfp import dsl, kubernetes

from helpers import kfvision
from kfvision.errors import KfvisionError
from kfvision_pipelines import argo, components
from kfvision_pipelines.pipeline import Compiled, MessageToDict


def exported(change):
    @dsl.pipeline
    def small(data: str):
        task = components.commit(snapshot=data).set_caching_options(False)
        change(task, data)

    return argo.workflow_template(Compiled(MessageToDict(small.pipeline_spec), MessageToDict(small.platform_spec)))


def conditional(task, _):
    with dsl.If(task.output == "yes"):
        components.prepare(part="a").set_caching_options(False)


def limited_loop(*_):
    with dsl.ParallelFor(["a", "b"], parallelism=1) as part:
        components.prepare(part=part).set_caching_options(False)


def test_a_plain_step_is_exported():
    _, step = exported(lambda *_: None)["spec"]["templates"]
    assert step["container"]["command"][-1] == "commit"
    assert step["container"]["args"] == ["snapshot={{inputs.parameters.snapshot}}"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (conditional, "triggerPolicy"),
        (limited_loop, "iteratorPolicy"),
        (lambda task, _: task.set_caching_options(True), "enableCache"),
        (lambda task, _: task.set_memory_limit("1G"), "resources"),
        (lambda task, _: task.set_env_variable("A", "b"), "env"),
        (lambda task, _: task.set_retry(1, policy="OnError"), "policy"),
        (lambda task, _: kubernetes.add_node_selector(task, "a", "b"), "nodeSelector"),
        (lambda _, data: components.prepare(part=f"{data}/a").set_caching_options(False), "pipelinechannel--data"),
    ],
)
def test_a_construct_that_the_export_does_not_know_is_refused(change, named):
    with pytest.raises(KfvisionError, match=named):
        exported(change)


def test_compile_writes_a_template_and_its_schedule():
    words = ["compile", "--target", "argo", "--image", "mine:1", "--cron", "30 1 * * *"]
    assert "Give --data" in kfvision(*words, status=2).stderr
    template, cron = yaml.safe_load_all(kfvision(*words, "--data", "s3://bucket/a: b").stdout)
    assert {step["container"]["image"] for step in template["spec"]["templates"] if "container" in step} == {"mine:1"}
    assert (cron["spec"]["schedules"], cron["spec"]["suspend"]) == (["30 1 * * *"], False)
    assert cron["spec"]["workflowSpec"]["arguments"]["parameters"] == [{"name": "data", "value": "s3://bucket/a: b"}]
