"""The report of a model with a thousand classes, in a real browser."""

import base64
import re
import shutil
import subprocess
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from helpers import encoded, texture
from kfvision.reports.page import Thumbnail, render_report

HOSTILE = "<script>console.error('ran')</script>\"><img src=/x>"
NAMES = [HOSTILE, *(f"class {number}" for number in range(999))]


@pytest.fixture(scope="module")
def page():
    interval, pair = (
        {"value": 0.01, "low": -0.01, "high": 0.03},
        [{"path": HOSTILE, "same_as": "b", "same_label": False}],
    )
    compared = dict.fromkeys(("challenger", "champion", "gain"), interval) | {
        "metric": "top1",
        "samples": 9,
        "groups": 4,
        "confidence": 0.95,
    }
    compared |= {"classes": {"class 7": {"challenger": 0.5, "champion": 1.0}}, "new_classes": {HOSTILE: 0.5}}
    dataset = {
        "id": "d",
        "classes": NAMES,
        "splits": dict.fromkeys(("train", "val", "test"), 9),
        "imbalance": 1,
        "conflicts": [{"paths": ["c1", "c2"]}],
    }
    dataset |= {
        "class_splits": dict.fromkeys(NAMES, dataset["splits"]),
        "quarantined": [{"path": "q.jpg", "reason": HOSTILE}],
    }
    training = dict.fromkeys(("id", "steps", "samples_per_second", "workers", "device", "precision", "loader"), 1)
    summary = {
        "model": {"name": "my pets", "version": 2},
        "gate": {
            "outcome": "held",
            "reason": HOSTILE,
            "champion": 1,
            "comparison": compared,
            "changes": None,
            "overrule": "kfvision promote 'models:/my pets/2'",
        },
        "metrics": {"top1": 0.5},
        "evaluation": {"samples": 9, "trained_on": 3, "unconfirmed": 0, "unreadable": []},
        "per_class": {name: {"samples": 2, "recall": number / 1000} for number, name in enumerate(NAMES)},
        "dataset": dataset | dict.fromkeys(("leaks", "duplicates", "near_duplicates"), pair),
        "training": training | {"selected": {"weights": "raw", "step": 1}},
    }
    picture = Thumbnail(HOSTILE, HOSTILE, HOSTILE, base64.b64encode(encoded(texture(1), "JPEG")).decode())
    curves = [{"step": step, "loss": 1 / step} for step in range(1, 50_000)]
    return render_report(summary, [picture], curves, [(name, NAMES[0]) for name in NAMES], {"Evaluating": 3.0})


def test_it_leads_with_the_verdict_and_the_weakest_classes_and_stays_small(page):
    shown = re.sub(r"(?s)<details>.*?</details>", "", page)
    assert shown.count("<tr>") < 80 and len(page) < 300_000 and "<td>class 998</td>" in page
    assert shown.index("Held for a person") < shown.index("<td>class 7</td>") < shown.index("<td>class 0</td>")
    assert "kfvision promote &#39;models:/my pets/2&#39;" in page
    assert "9 test samples in 4 groups" in page and "3 more are left out" in page
    assert all(text in page for text in ("q.jpg", "c1, c2", "Copies across splits, left out: 1", "has another label"))


@pytest.mark.browser
def test_chromium_shows_it_with_no_error_and_no_request(page, tmp_path):
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    def open_in_browser(html):
        (tmp_path / "report.html").write_text(html)
        address = f"http://127.0.0.1:{server.server_port}/report.html"
        quiet = (
            "--disable-background-networking --disable-component-update --disable-sync --no-first-run --disable-quic"
        )
        command = [
            shutil.which("chromium"),
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--no-proxy-server",
            *quiet.split(),
        ]
        command += [
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            f"--user-data-dir={tmp_path / 'profile'}",
        ]
        done = subprocess.run(
            [*command, "--enable-logging=stderr", "--dump-dom", address], capture_output=True, text=True, timeout=120
        )
        return done.stdout, [line for line in done.stderr.splitlines() if ":CONSOLE" in line]

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        document, console = open_in_browser(page)
        assert (console, asked) == ([], ["/report.html"]) and "<td>&lt;script&gt;console.error('ran')" in document
        assert open_in_browser(page + "<img src='/x'>")[1], "a request would have shown in the console"
        server.shutdown()
