"""The variables of KFP's MLflow plugin, or of another MLflow run around ours, change no result."""

import json
import os
import shutil
from unittest.mock import patch

import pytest
from mlflow import MlflowClient

from chart_mlflow import PASSWORD, USERNAME, charts_server, secret, site_of
from helpers import tiny_task
from kfvision.registry.client import connect
from kfvision.workspace import Workspace
from kfvision_pipelines.runtime import take_on_environment
from mlflow_proxy import proxy_to
from release_steps import FORCED, run_steps

pytestmark = pytest.mark.tools

LOGINS = {
    "kubernetes": {},
    "bearer": {"MLFLOW_TRACKING_TOKEN": "the plugin's token"},
    "basic-auth": {USERNAME: "plugin", PASSWORD: "the plugin's password"},
}


@pytest.fixture(autouse=True)
def own_environment():
    with patch.dict(os.environ):
        yield


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with charts_server(tmp_path_factory.mktemp("volume")) as server:
        yield server


@pytest.fixture
def plugin(mlflow_server, tmp_path):
    """Gives the variables that KFP 2.17 sets in a step. Its server must get no request from us."""
    client, requests = MlflowClient(mlflow_server), []
    run = client.create_run(client.create_experiment(str(tmp_path))).info

    def variables(auth, injects=True, workspaces=False):
        config = {"endpoint": address, "parentRunId": run.run_id, "experimentId": run.experiment_id, "authType": auth}
        found = dict(LOGINS[auth])
        if workspaces:
            config |= {"workspacesEnabled": True, "workspace": "team"}
        if injects:
            config["injectUserEnvVars"] = True
            found |= {"MLFLOW_RUN_ID": run.run_id, "MLFLOW_EXPERIMENT_ID": run.experiment_id}
            found |= {"MLFLOW_TRACKING_URI": address} | ({"MLFLOW_WORKSPACE": "team"} if workspaces else {})
            if auth == "kubernetes":
                found["MLFLOW_TRACKING_AUTH"] = "kubernetes-namespaced" if workspaces else "kubernetes"
        return found | {"KFP_MLFLOW_CONFIG": json.dumps(config)}

    with proxy_to(mlflow_server, lambda _, path: requests.append(path)) as address:
        yield variables
    assert not requests


@pytest.fixture(scope="module")
def trained(shapes, tmp_path_factory):
    """A workspace whose model is not yet registered."""
    run_steps(tiny_task(*FORCED, name="pets"), shapes, folder := tmp_path_factory.mktemp("trained"), registers=False)
    return folder


def result_of_a_night(shapes, trained, folder):
    """All that MLflow then holds of it, but for times and MLflow's own ids. Its names are given up for the next."""
    run_steps(tiny_task(*FORCED, name="pets"), shapes, shutil.copytree(trained, folder))
    with connect(Workspace.create(str(folder))) as client:
        version = client.get_model_version_by_alias("pets", "champion")
        run = client.get_run(version.run_id)
        experiment = client.get_experiment(run.info.experiment_id)
        files = sorted(file.path for part in (None, "model") for file in client.list_artifacts(version.run_id, part))
        client.rename_experiment(experiment.experiment_id, version.run_id)
        client.rename_registered_model("pets", version.run_id)
        place = client.tracking_uri.replace(str(folder), "")
    tags = {key: value.replace(version.run_id, "") for key, value in version.tags.items() if not key.endswith(".at")}
    assert "test_top1" in run.data.metrics and "model/MLmodel" in files
    return place, experiment.name, run.info.status, run.data.to_dictionary(), str(version.version), tags, files


def mlflow_variables():
    return {name: value for name, value in os.environ.items() if name.startswith("MLFLOW_")}


@pytest.mark.parametrize("has_server", [True, False])
def test_the_plugin_changes_no_result(server, plugin, shapes, trained, tmp_path, has_server):
    values = {"mlflow": {"trackingUri": server.address, "existingSecret": "login"}} if has_server else {}
    site = site_of(values, login=secret(**server.login))
    with patch.dict(os.environ):
        take_on_environment(site)
        expected = result_of_a_night(shapes, trained, tmp_path / "without")
    os.environ.update(plugin("basic-auth", workspaces=has_server))
    take_on_environment(site)
    assert result_of_a_night(shapes, trained, tmp_path / "with") == expected


@pytest.mark.parametrize("auth", LOGINS)
@pytest.mark.parametrize("injects", [True, False])
def test_only_the_charts_login_goes_to_the_charts_server(plugin, auth, injects):
    site = site_of({"mlflow": {"trackingUri": "http://ours"}})
    expected = mlflow_variables() | {"MLFLOW_TRACKING_URI": "http://ours"}
    os.environ.update(plugin(auth, injects, workspaces=True))
    take_on_environment(site)
    assert mlflow_variables() == expected


def test_what_the_chart_or_the_image_sets_holds(plugin):
    wanted = {"MLFLOW_TRACKING_AUTH": "kubernetes", "MLFLOW_WORKSPACE": "ours", "MLFLOW_TRACKING_URI": "http://ours"}
    with patch.dict(os.environ, plugin("kubernetes", workspaces=True)):
        take_on_environment(site_of({"env": [{"name": name, "value": value} for name, value in wanted.items()]}))
        assert wanted.items() <= mlflow_variables().items() and "MLFLOW_RUN_ID" not in mlflow_variables()
    for others in {}, plugin("bearer", injects=False):
        os.environ.update(wanted | others)
        take_on_environment(site_of({}))
        assert wanted.items() <= mlflow_variables().items()


@pytest.mark.long
def test_a_run_that_is_named_in_a_laptops_environment_is_left_alone(server, shapes, trained, tmp_path):
    os.environ.update(server.login, MLFLOW_TRACKING_URI=server.address)
    expected = result_of_a_night(shapes, trained, tmp_path / "without")
    client = MlflowClient(server.address)
    run = client.create_run(experiment := client.create_experiment("notebook"))
    os.environ.update(MLFLOW_RUN_ID=run.info.run_id, MLFLOW_EXPERIMENT_ID=experiment, MLFLOW_EXPERIMENT_NAME="other")
    assert result_of_a_night(shapes, trained, tmp_path / "with") == expected
    assert [one.to_dictionary() for one in client.search_runs([experiment])] == [run.to_dictionary()]
    assert not client.list_artifacts(run.info.run_id) and not client.get_experiment_by_name("other")
