"""With VALUES, the suite has a release of its own, whose limits are short enough to wait for."""

import json
import os
import subprocess

from helpers import REPOSITORY

_MARK = "kfvision.io/made-by=test"
_FOR_THE_SUITE = {
    "prepare": {"filesPerPart": 1000, "maxParts": 2},
    "steps": {"startTimeoutSeconds": 150},
    "training": {"startTimeoutSeconds": 90},
    "argo": {"enabled": True},
}


def helm(site, *words, values=None):
    command = ["helm", *map(str, words), "-n", site.namespace]
    done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def install(site, **more):
    everyones, ours = (helm(site, "list", "-q", "-f", "^kfvision$", *words) for words in ([], ["-l", _MARK]))
    assert everyones == ours, "The namespace has a release in use. Leave VALUES out, or name another NAMESPACE."
    values = _FOR_THE_SUITE | more
    if url := os.environ.get("WEBHOOK_URL"):
        variables = {"KFVISION_WEBHOOK_URL": url, "PYTHONPATH": "/opt/own-code"}  # KServe refuses the second as it is
        values |= {"env": [{"name": name, "value": value} for name, value in variables.items()]}
    words = ["--labels", _MARK, "--wait", "--timeout=15m", "-f", os.environ["VALUES"], "-f", "-"]
    return helm(site, "upgrade", "--install", "kfvision", REPOSITORY / "charts/kfvision", *words, values=values)
