"""A bucket that goes away. A clock that only the waiting moves shows how long that is, whatever the machine's load."""

import threading
import time
from types import SimpleNamespace

import pytest
from botocore.exceptions import EndpointConnectionError, ReadTimeoutError
from botocore.httpsession import URLLib3Session

from helpers import SMALL_NET, prepared, tiny_task
from kfvision import pipeline
from kfvision.errors import KfvisionError, Stopped, Unavailable
from kfvision.launch import local
from kfvision.steps.train import train
from kfvision.storage import open_store
from s3_server import on_both_servers

pytestmark = on_both_servers

PATIENCE_S = 60


@pytest.fixture
def outage(s3_root, monkeypatch):
    """From the first request for which `begins` holds, the real server is `kind` for `lasts_s`."""
    state = SimpleNamespace(kind="refused", begins=lambda *_: False, lasts_s=1e9, waited_s=None)
    send, monotonic, sleep = URLLib3Session.send, time.monotonic, time.sleep

    def wait(seconds):
        if state.waited_s is not None and threading.current_thread() is threading.main_thread():
            state.waited_s += seconds
        else:
            sleep(min(seconds, 0.01))

    def failing_send(session, request):
        if state.waited_s is None and state.begins(request.method, request.url):
            state.waited_s = 0
        if state.waited_s is None or state.waited_s >= state.lasts_s:
            return send(session, request)
        if state.kind == "refused":
            raise EndpointConnectionError(endpoint_url=request.url)
        wait(request.context["read_timeout"])
        raise ReadTimeoutError(endpoint_url=request.url)

    monkeypatch.setattr(URLLib3Session, "send", failing_send)
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + (state.waited_s or 0))
    monkeypatch.setattr(time, "sleep", wait)
    yield state
    state.lasts_s = 0
    open_store(s3_root).exists("back")  # later tests share this process's view of the bucket


class IdleAgent:
    """Stands in for workers that go on until they are ended. They cannot save, so they use up any grace."""

    def start(self, folder, workers, options, variables, log_file):
        log_file.write_text("started")
        return self

    def has_ended(self, within_s):
        return False

    def end(self, grace_s):
        time.sleep(grace_s)


@pytest.mark.parametrize("kind", ["refused", "frozen"])
@pytest.mark.parametrize("place", ["/pending-0", "/shards/", "/manifest"])
def test_a_prepare_fails_after_one_patience(s3_root, shapes, outage, kind, place):
    outage.kind, outage.begins = kind, lambda method, target: method == "PUT" and place in target
    with pytest.raises(Unavailable, match="cannot be reached") as raised:
        pipeline.prepare(tiny_task(), str(shapes), s3_root)
    assert PATIENCE_S - 5 <= outage.waited_s <= PATIENCE_S + 10
    assert "KFVISION_S3_PATIENCE_S" in str(raised.value)


@pytest.fixture
def training(s3_root, shapes, monkeypatch):
    task = tiny_task(SMALL_NET)
    dataset, _ = prepared(task, shapes, s3_root)
    monkeypatch.setattr("kfvision.registry.runs.LiveCurves._keep_sending", lambda _: None)

    def run(agent):
        monkeypatch.setattr(local, "Torchrun", agent.start)
        train(task, dataset.store.uri)

    return run


@pytest.mark.parametrize("kind", ["refused", "frozen"])
def test_a_training_fails_after_one_patience(training, outage, kind):
    class Agent(IdleAgent):
        def has_ended(self, within_s):
            outage.kind, outage.begins = kind, lambda *_: True

    with pytest.raises(Unavailable, match="/ranks cannot be reached"):
        training(Agent())
    assert PATIENCE_S - 5 <= outage.waited_s <= PATIENCE_S + 10


def test_a_stop_with_the_bucket_gone_says_that_steps_may_be_lost(training, outage):
    class Agent(IdleAgent):
        def has_ended(self, within_s):
            outage.begins = lambda *_: True
            raise Stopped

    with pytest.raises(KfvisionError, match=r"Stopped, but .* may be lost.*cannot be reached"):
        training(Agent())


@pytest.mark.parametrize("kind", ["refused", "frozen"])
def test_each_passing_outage_has_the_whole_patience(s3_root, outage, kind):
    store = open_store(s3_root)
    store.write("a", b"1")
    outage.kind, outage.begins, outage.lasts_s = kind, lambda *_: True, 0
    for _ in range(3):
        outage.lasts_s = (outage.waited_s or 0) + PATIENCE_S - 10
        assert store.read("a") == b"1"


def test_a_bucket_that_was_given_up_is_used_as_soon_as_it_is_back(s3_root, outage):
    store = open_store(s3_root)
    store.write("a", b"1")
    outage.begins = lambda *_: True
    with pytest.raises(Unavailable):
        store.read("a")
    outage.lasts_s = 0
    assert store.read("a") == b"1"


@pytest.mark.parametrize("read", [lambda store: store.read("a"), lambda store: store.read_range("a", 0, 1)])
def test_a_real_socket_that_freezes_is_tried_again_and_then_given_up(s3_root, proxy, monkeypatch, read):
    monkeypatch.setenv("KFVISION_S3_PATIENCE_S", "1.5")
    monkeypatch.setattr("kfvision.storage.retries._FIRST_TIMEOUT_S", 1)
    store = open_store(s3_root)
    store.write("a", b"1")
    proxy.rule = lambda _: "freeze"
    with pytest.raises(Unavailable, match="timed out"):
        read(store)
    assert 2 <= len(proxy.requests) <= 4
