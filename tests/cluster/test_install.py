"""The chart on a real API server."""

import pytest
import yaml
from cluster.step_pods import kubectl

from helm import CHART, EVERYTHING, helm, rendered, settings_of
from helpers import REPOSITORY
from kfvision.launch.kubernetes.manifests import KINDS, JobRequest

pytestmark = pytest.mark.cluster


def validate(objects):
    body = {"apiVersion": "v1", "kind": "List", "items": list(objects)}
    return kubectl("create", "-n", "default", "--dry-run=server", "--validate=strict", "-f", "-", body=body)


def test_it_uploads_the_pipeline_and_passes_its_own_test(site):
    assert [one["display_name"] for one in site.kfp.pipelines] == ["kfvision", "kfvision-predict"]
    assert {one["display_name"].partition("-0-")[0] for one in site.kfp.versions} == {"kfvision", "kfvision-predict"}
    said = helm("test", "kfvision", "-n", site.namespace, "--logs")
    assert said.count("\nok ") == 5 and "A TrainJob can be created" in said
    assert "with Kubeflow Trainer 2.3 or later" in said and "Kubeflow Pipelines 2.17 retries" in said


def test_every_generated_object_passes_strict_validation(site):
    objects = rendered(EVERYTHING)
    jobs = [
        kind.manifest(JobRequest("s3://b/trainings/0", 4, 8, 120, "i", None), settings_of(objects)) for kind in KINDS
    ]
    objects.pop(("Pod", "kfvision-doctor"))  # its account is not there in a dry run, and `helm test` has run it
    assert validate([*objects.values(), *jobs]).count("created") == len(objects) + 2
    assert validate(yaml.safe_load_all((REPOSITORY / "pipelines/compiled/argo.yaml").read_text())).count("created") == 2
    assert "STATUS: deployed" in helm("install", "kfvision", CHART, "-n", "defaults", "--create-namespace")
    helm("uninstall", "kfvision", "-n", "defaults")

    jobs[0]["spec"]["podTemplateOverrides"] = []
    with pytest.raises(AssertionError, match="unknown field"):
        validate(jobs)
