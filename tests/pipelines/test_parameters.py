"""Text that KFP, Argo or the kubelet would rewrite keeps its meaning."""

import json
import re
import shlex

import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from kfvision.storage import open_store
from kfvision_pipelines.parameters import as_typed, escaped, from_parameter

PIECES = [
    "$",
    "$$",
    "$(HOME)",
    "{{",
    "{",
    "workflow.name}}",
    "/kfp-workspace",
    "python3",
    "'",
    '"',
    "\\",
    " ",
    "%24",
    "é",
]
TEXT = st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join)


@given(TEXT)
@settings(max_examples=150, derandomize=True, deadline=None)
def test_nothing_is_left_to_rewrite_and_the_meaning_stays(text):
    recipe = {"model": {"options": {text: text}}}
    plain = {"data": f"s3://bucket/a{text}z", "workspace": f"/mnt/a{text}z", "nodes": 2}
    plain |= {"recipe": json.dumps(recipe), "overrides": shlex.join([f"a={text}", "b=kfp-workspace"])}
    sent = escaped(plain)
    assert not re.search(r"\$[$(]|\{\{|kfp-workspace|python3", " ".join(map(str, sent.values())))
    assert open_store(sent["workspace"]).uri == open_store(plain["workspace"]).uri
    assert open_store(from_parameter(sent["data"])).uri == open_store(plain["data"]).uri
    assert yaml.safe_load(sent["recipe"]) == recipe and sent["nodes"] == 2
    assert shlex.split(sent["overrides"]) == [f"a={text}", "b=kfp-workspace"]


def test_plain_parameters_stay_readable():
    plain = {"data": "s3://bucket/my photos", "recipe": "classify", "overrides": "a=[1, 2]", "workspace": ""}
    assert escaped(plain) == plain


def test_the_first_step_takes_from_its_workflow_what_the_kubelet_has_changed():
    def arguments(**values):
        return {"arguments": {"parameters": [{"name": name, "value": value} for name, value in values.items()]}}

    config = json.dumps({"parameterValues": {"data": "/a$$b", "nodes": 2}})
    entrypoint = {"dag": {"tasks": [{"name": "root-driver", **arguments(**{"runtime-config": config})}]}}
    of_kfp = {"templates": [{"container": {"args": ["--pipeline_name", "kfvision"]}}, entrypoint]}
    of_argo = {"workflowTemplateRef": {"name": "kfvision"}, **arguments(data="/a$$b")}
    for spec in (of_kfp, of_argo):
        assert as_typed({"spec": spec}, data="/a$b", recipe="classify") == ["/a$$b", "classify"]
    # In a user's own pipeline, `data` may be another step's.
    assert as_typed({"spec": arguments(data="/a$$b")}, data="/elsewhere") == ["/elsewhere"]
