"""Requests that come together, too large or too many; the token; and a server's start and end."""

import json
import logging
import signal
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from helpers import KFVISION, encoded, free_port, serving, wait_for
from kfvision.errors import InputError, KfvisionError
from kfvision.inference.predictor import Predictor
from kfvision.server import model, room
from kfvision.server.batching import Lane
from kfvision.server.settings import Settings, allowed_address, listen
from live_server import PHOTOS, Client, as_predict_gives, served, stalled_model
from tiny_tasks import untrained

MIB = 2**20


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return untrained("classify", tmp_path_factory.mktemp("bundle")).store.uri


@pytest.fixture(scope="module")
def expected(bundle):
    return as_predict_gives(bundle, PHOTOS)


@pytest.fixture
def threads():
    with ThreadPoolExecutor(16) as pool:
        yield pool


def predictions(futures):
    return [one for future in futures for one in future.result().json()["predictions"]]


def begun(client, length, sent=b""):
    connection = client.connection()
    connection.request("POST", "/predict", sent, {"Content-Length": str(length)})
    return closing(connection)


def test_requests_that_wait_together_share_a_batch_and_each_gets_its_own_answer(bundle, expected, threads):
    with served(bundle) as client:
        with stalled_model() as sizes:
            answers = [threads.submit(client.post, data=PHOTOS[0])]
            wait_for(lambda: sizes)
            answers += [threads.submit(client.post, data=photo) for photo in PHOTOS[1:7]]
            client.wait_until_it_holds(7)
            wait_for(lambda: len(client.follower.model._usual._requests) == 6)
        assert predictions(answers) == expected[:7]
        assert [client.metric(f"kfvision_batch_files_{part}") for part in ("count", "sum")] == [2, 7]
        assert client.metric("kfvision_files_total", name="digits", outcome="predicted") == 7


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 20), max_size=8), st.integers(1, 9))
def test_requests_take_turns_in_full_batches(counts, most):
    batches, items = [], [[(at, request) for at in range(count)] for request, count in enumerate(counts)]
    lane = Lane(batches.append, most)
    with lane._changed:
        for request in items:
            lane.add(request)
    lane.close()
    assert [item for batch in batches for item in batch] == sorted(item for request in items for item in request)
    assert all(len(batch) == most for batch in batches[:-1])


def test_a_photo_does_not_wait_for_huge_images(bundle, expected, threads, monkeypatch):
    monkeypatch.setattr(model, "_HUGE_PIXELS", 10_000)
    with served(bundle) as client:
        real, huge = client.follower.model._predictor.predict, encoded(Image.new("1", (200, 200)))
        with stalled_model() as sizes:
            waiting = [threads.submit(client.post, data=huge) for _ in range(3)]
            wait_for(lambda: sizes)
            client.wait_until_it_holds(3)
            with monkeypatch.context() as patch:
                patch.setattr(client.follower.model._predictor, "predict", real)
                assert client.post(data=PHOTOS[0]).json()["predictions"] == expected[:1]
        assert all("label" in one for one in predictions(waiting))


def test_an_image_counts_by_the_memory_that_its_format_takes(bundle):
    kinds = ("PNG", {}), ("JPEG", {}), ("JPEG", {"progressive": True}), ("WEBP", {"method": 0}), ("TIFF", {})
    files = [("image", encoded(Image.new("L", (1000, 1000)), kind, **options)) for kind, options in kinds]
    with served(bundle, max_megapixels=1) as client:
        answers = client.post(files=files).json()["predictions"]
    assert ["--max-megapixels" in one.get("error", "") for one in answers] == [False, False, True, True, True]


def test_a_file_that_the_model_fails_on_spoils_no_other(bundle, expected, monkeypatch):
    def run(self, prepared, real=Predictor._run):
        if any(one.sample.size == (30, 41) for one in prepared):
            raise RuntimeError("a private detail")
        return real(self, prepared)

    monkeypatch.setattr(Predictor, "_run", run)
    with served(bundle) as client:
        first, failed, last = client.post(files=[("image", photo) for photo in PHOTOS[:3]]).json()["predictions"]
        assert [first, last] == [expected[0], expected[2]] and "the model failed" in failed["error"]
        alone = client.post(data=PHOTOS[1])
        assert alone.status_code == 500 and "private" not in alone.text


def test_a_model_that_cannot_answer_never_becomes_ready(bundle, monkeypatch):
    monkeypatch.setattr(Predictor, "_run", lambda *_: [{"label": "a", "score": float("nan")}])
    with served(bundle, loads=False) as client:
        with pytest.raises(KfvisionError, match="fails on a trial image"):
            client.follower.load()
        assert client.get("/v2/health/live").json() == {"live": True}
        assert [client.get("/v2/health/ready").status_code, client.post(data=PHOTOS[0]).status_code] == [503, 503]


def test_too_large_a_request_gets_413_before_it_is_sent(bundle):
    with served(bundle, request_mib=1, queue_mib=4) as client:
        with begun(client, MIB + 1) as connection:
            answer = connection.getresponse()
            assert answer.status == 413 and "larger than 1 MiB" in json.load(answer)["error"]
        assert client.post(data=(bytes(MIB // 2) for _ in range(3))).status_code == 413  # with no stated length
        assert client.post(data=PHOTOS[0].ljust(MIB, b"\0")).status_code == 200
        assert [client.post(files=[("image", PHOTOS[0])] * count).status_code for count in (4, 5)] == [200, 413]
        with pytest.raises(urllib.error.HTTPError, match="413"):  # it reads only when all is sent, and then closes
            urllib.request.urlopen(f"{client.url}/predict", bytes(30 * MIB))
        client.wait_until_it_holds(0)


def test_a_full_server_says_so_at_once_stays_ready_and_recovers(bundle, expected, threads):
    with served(bundle, request_mib=2, queue_mib=3) as client:
        with stalled_model():
            answers = [threads.submit(client.post, data=photo) for photo in PHOTOS[:2]]
            client.wait_until_it_holds(2)
            assert client.post(files=[("image", PHOTOS[0])] * 2).status_code == 503
            with begun(client, 2 * MIB) as connection:
                answer = connection.getresponse()
                assert (answer.status, answer.headers["Retry-After"]) == (503, "1")
            assert client.get("/v2/health/ready").json()["ready"]
        assert predictions(answers) == expected[:2]
        assert client.post(files=[("image", PHOTOS[0])] * 3).status_code == 200


def test_callers_that_stall_or_hang_up_give_their_place_back_and_are_not_predicted(bundle, monkeypatch):
    with served(bundle) as client:
        with stalled_model() as sizes, ExitStack() as callers:
            for photo in PHOTOS[:4]:
                callers.enter_context(begun(client, len(photo), photo))
                wait_for(lambda: sizes)
            callers.enter_context(begun(client, 100, b"half"))
            client.wait_until_it_holds(5)
            callers.close()
            client.wait_until_it_holds(0)
        assert client.post(data=PHOTOS[0]).ok and client.metric("kfvision_files_total") == 2
        assert client.metric("kfvision_requests_total", status="499") == 5
        monkeypatch.setattr(room, "_FIRST_SECONDS", 0.05)
        with begun(client, 100, b"half") as connection:
            assert connection.getresponse().status == 408


def test_at_the_end_it_finishes_its_requests(bundle, expected, threads):
    def is_closed():
        try:
            client.get("/v2/health/live")
        except requests.ConnectionError:
            return True

    with ExitStack() as stack:
        client = stack.enter_context(served(bundle, linger_seconds=1))
        with stalled_model():
            answers = [threads.submit(client.post, data=photo) for photo in PHOTOS[:3]]
            client.wait_until_it_holds(3)
            ending = threads.submit(stack.close)
            wait_for(is_closed)
        ending.result()
    assert predictions(answers) == expected[:3]


def test_the_token_guards_all_but_probes_and_the_page_and_is_shown_nowhere(bundle, caplog, capfd):
    caplog.set_level(logging.INFO)
    token = "s3cret-value"
    right = {"Authorization": f"Bearer {token}"}
    with served(bundle, token=token) as client:
        spec = client.get("/openapi.json").json()
        operations = [(path, *pair) for path, methods in spec["paths"].items() for pair in methods.items()]
        assert {path for path, _, one in operations if "security" not in one} == {"/v2/health/live", "/v2/health/ready"}
        for path, method, operation in operations:
            status = requests.request(method, client.url + path.format(name="digits", version=1)).status_code
            assert status == (401 if "security" in operation else 200)
        for wrong in (token, f"Basic {token}", f"Bearer {token}x", f"Bearer {token[:-1]}", "Bearer", "Bearer é"):
            assert (
                client.post(f"/predict?token={token}", PHOTOS[0], headers={"Authorization": wrong}).status_code == 401
            )
        assert client.post(data=PHOTOS[0], headers=right).ok
        shown = [client.get(path, headers=right).text for path in (f"/{token}", "/docs", "/openapi.json", "/metrics")]
    assert 'route="/predict",status="200"' in shown[-1]
    assert token not in "".join([*shown, caplog.text, *capfd.readouterr(), repr(Settings(token=token))])


def test_beyond_loopback_it_needs_a_token_or_a_word():
    assert {allowed_address(Settings(host=host))[1] for host in (Settings.host, "localhost")} == {"127.0.0.1"}
    for host in ("0.0.0.0", "0", "::"):
        with pytest.raises(InputError, match=r"Set KFVISION_SERVE_TOKEN.*--no-token"):
            allowed_address(Settings(host=host))
        assert allowed_address(Settings(host=host, token="a")) == allowed_address(Settings(host=host, no_token=True))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"token": ""}, "is empty"),
        ({"token": "a", "no_token": True}, "Leave out one"),
        ({"request_mib": 300}, "Raise --queue-mib"),
        ({"keep_share": 5}, "--keep-share is 5"),
    ],
)
def test_wrong_settings_are_refused(wrong, message):
    with pytest.raises(InputError, match=message):
        Settings(**wrong)


def test_a_port_that_is_taken_is_named(bundle):
    with served(bundle, loads=False) as client, pytest.raises(InputError, match=r"in use\. Choose another --port"):
        listen(Settings(port=int(client.url.rpartition(":")[2])))


@pytest.mark.faults
def test_the_command_outlives_twelve_huge_images_within_2_gib_and_ends_well_on_sigterm(bundle, expected, threads):
    huge, port = encoded(Image.new("1", (11_900, 10_000))), free_port()
    command = KFVISION, "serve", bundle, "--port", port, "--linger-seconds", 3
    with serving(command, port, "/v2/health/ready", stderr=subprocess.PIPE, text=True) as process:
        client = Client(process.address)
        answers = [threads.submit(client.post, data=huge) for _ in range(12)]
        wait_for(lambda: client.metric("kfvision_queue_bytes") >= 11 * MIB)
        assert client.post(data=PHOTOS[0]).json()["predictions"] == expected[:1]
        assert sum(answer.done() for answer in answers) < 6
        wait_for(lambda: sum(answer.done() for answer in answers) >= 10)
        peak_kib = int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0])
        process.send_signal(signal.SIGTERM)
        wait_for(lambda: client.get("/v2/health/ready").status_code == 503)
        answers.append(threads.submit(client.post, data=PHOTOS[0]))
        assert all("label" in one for one in predictions(answers))
        assert process.wait(60) == 0 and "Traceback" not in process.stderr.read()
    assert peak_kib < 2 * 2**20
