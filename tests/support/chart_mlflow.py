"""The chart's MLflow server, started on loopback with the command and the variables that the chart gives its pod."""

import base64
import contextlib
import os
import sys
from types import SimpleNamespace

from helm import rendered, settings_of
from helpers import free_port, serving
from kfvision.launch.kubernetes.site import Site

USERNAME, PASSWORD = "MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD"
SERVER = {"mlflow": {"server": {"enabled": True}}}


def container_of(objects):
    return objects["Deployment", "kfvision-mlflow"]["spec"]["template"]["spec"]["containers"][0]


def secret(**values):
    return {"data": {key: base64.b64encode(value.encode()).decode() for key, value in values.items()}}


def values_of(secret):
    return {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}


def variables_of(objects):
    """Of the server, as the kubelet resolves them."""
    found = {"POD_IP": "127.0.0.1"}
    for variable in container_of(objects)["env"]:
        if reference := variable.get("valueFrom", {}).get("secretKeyRef"):
            found[variable["name"]] = values_of(objects["Secret", reference["name"]])[reference["key"]]
        elif "value" in variable:
            found[variable["name"]] = variable["value"].replace("$(POD_IP)", found["POD_IP"])
    return found


def server_command(objects, volume, port):
    """The later --host and --port win."""
    python, flag, module, *words = container_of(objects)["command"]
    assert python == "python"
    return [sys.executable, flag, module, f"--volume={volume}", *words, "--host=127.0.0.1", f"--port={port}"]


@contextlib.contextmanager
def charts_server(volume, objects=None, **keywords):
    objects, port = objects or rendered(SERVER), free_port()
    variables, ready = variables_of(objects), container_of(objects)["readinessProbe"]["httpGet"]["path"]
    with serving(server_command(objects, volume, port), port, ready, env=os.environ | variables, **keywords) as server:
        server.login = {name: variables[name].strip() for name in (USERNAME, PASSWORD)}
        server.auth = tuple(server.login.values())
        yield server


def site_of(values, **secrets):
    """With these Secrets in its namespace."""
    api = SimpleNamespace(get=lambda _, name: secrets.get(name))
    return Site(api, settings_of(rendered(values)))
