"""The real server on loopback, in a thread of the test's process."""

import base64
import http.client
import threading
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from helpers import encoded, texture, wait_for
from kfvision.api import load_model
from kfvision.inference.predictor import Predictor
from kfvision.server.running import listening
from kfvision.server.settings import Settings

PHOTOS = [encoded(texture(seed, 40 + seed, 30), "JPEG" if seed % 2 else "PNG") for seed in range(12)]


class Client:
    def __init__(self, url, follower=None):
        self.url, self.follower = url, follower

    def get(self, path, **keywords):
        return requests.get(self.url + path, timeout=60, **keywords)

    def post(self, path="/predict", data=None, **keywords):
        return requests.post(self.url + path, data, timeout=60, **keywords)

    def connection(self):
        return http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=60)

    def metric(self, name, /, **labels):
        samples = (
            one for family in text_string_to_metric_families(self.get("/metrics").text) for one in family.samples
        )
        return sum(one.value for one in samples if one.name == name and labels.items() <= one.labels.items())

    def wait_until_it_holds(self, mib):
        wait_for(lambda: self.metric("kfvision_queue_bytes") == mib * 2**20, 60)


@contextmanager
def served(model, workspace="nowhere", loads=True, **settings):
    with listening(str(model), str(workspace), Settings(port=0, **settings)) as running:
        if loads:
            running.follower.load()
        yield Client(running.url, running.follower)


@contextmanager
def stalled_model():
    """No batch ends within the block. It gives the sizes of those that have begun, then or later."""
    sizes, go_on, predict = [], threading.Event(), Predictor.predict

    def stalled(self, files, extras):
        sizes.append(len(files))
        assert go_on.wait(60)
        return predict(self, files, extras)

    with patch.object(Predictor, "predict", stalled):
        try:
            yield sizes
        finally:
            go_on.set()


def in_base64(content):
    return base64.b64encode(content).decode()


def as_predict_gives(model, files, workspace="nowhere", **keywords):
    """What the command answers, to compare with. Batches of other sizes round in other ways."""
    with load_model(model, workspace=workspace) as loaded:
        answers = loaded.predict(files, keep_going=True, **keywords)
    return [roughly({key: value for key, value in one.items() if key != "path"}) for one in answers]


def roughly(value):
    if isinstance(value, dict):
        return {key: roughly(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return list(map(roughly, value))
    return pytest.approx(value, abs=1e-5 if abs(value) <= 1 else 0.011) if isinstance(value, float) else value
