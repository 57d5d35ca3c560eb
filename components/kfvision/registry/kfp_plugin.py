"""KFP's MLflow plugin keeps runs of its own, on a server of its own choice. Its variables must not steer ours."""

import json
import os

from kfvision.errors import KfvisionError

_CONFIG = "KFP_MLFLOW_CONFIG"  # in every step's pod, where the plugin is on
_LOGINS = {
    "bearer": ["MLFLOW_TRACKING_TOKEN"],
    "basic-auth": ["MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD"],
}


def drop_plugin_variables() -> None:
    """Only those that the plugin has set, so that what the image or a PodDefault sets still holds.

    KFP's launcher is another process, and keeps them all.
    """
    try:
        config = dict(json.loads(os.environ.pop(_CONFIG, "") or "{}"))
    except (TypeError, ValueError):
        raise KfvisionError(f"{_CONFIG} is no JSON object. Only KFP's MLflow plugin may set that variable.") from None
    names = [*_LOGINS.get(config.get("authType", ""), ())]  # for the launcher, whatever `injectUserEnvVars` says
    if config.get("injectUserEnvVars"):
        names += ["MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "MLFLOW_TRACKING_URI"]
        if config.get("workspacesEnabled"):
            names.append("MLFLOW_WORKSPACE")
        if config.get("authType") == "kubernetes":
            names.append("MLFLOW_TRACKING_AUTH")
    for name in names:
        os.environ.pop(name, None)
