"""The report of a model with a thousand classes, in a real browser."""

import base64
import re
import shutil
import subprocess
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

from helpers import encoded, texture, tiny_task
from kfvision.inference.decision import Calibration
from kfvision.reports.charts import line_chart
from kfvision.reports.page import Thumbnail, render_report

HOSTILE = "<script>console.error('ran')</script>\"><img src=/x>"
NAMES = [HOSTILE, *(f"class {number}" for number in range(999))]


def summary_of_a_run():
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
    compared |= {"classes": {"class 700": {"challenger": 0.5, "champion": 1.0}}, "new_classes": {HOSTILE: 0.5}}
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
    return {
        "model": {"name": "my pets", "version": 2},
        "gate": {
            "outcome": "held",
            "reason": HOSTILE,
            "champion": 1,
            "comparison": compared,
            "changes": None,
            "overrule": "kfvision promote 'models:/my pets/2'",
        },
        "metrics": {"top1": 0.5, "macro_recall": 0.25},
        "baseline": {"top1": 0.125},
        "warnings": [f"recall is 0 for {HOSTILE}"],
        "actions": [{"kind": "more_data", "title": "Label more.", "text": HOSTILE, "command": HOSTILE}],
        "decision": {"precision": 0.9, "threshold": 0.6, "note": "Scores from 0.6 are accepted."},
        "evaluation": {"samples": 9, "trained_on": 3, "unconfirmed": 0, "unreadable": []},
        "per_class": {
            name: {"samples": 2, "precision": 1 - number / 999, "recall": number / 1000}
            for number, name in enumerate(NAMES)
        },
        "dataset": dataset | dict.fromkeys(("leaks", "duplicates", "near_duplicates"), pair),
        "training": training | {"selected": {"weights": "raw", "step": 1}},
    }


@pytest.fixture(scope="module")
def page():
    picture = Thumbnail(HOSTILE, HOSTILE, HOSTILE, base64.b64encode(encoded(texture(1), "JPEG")).decode())
    curves = [{"step": step, "loss": 1 / step} for step in range(1, 50_000)]
    calibration = Calibration.fit([(0.9, True), (0.6, True), (0.3, False)], 3, 3)
    settings = {"optimizer.lr": {"first": 0.1, "second": 0.02}, "model.name": {"first": None, "second": HOSTILE}}
    shown = [picture], curves, [(name, NAMES[0]) for name in NAMES], {"Evaluating": 3.0}, calibration, settings
    return render_report(summary_of_a_run(), tiny_task(), *shown)


def test_it_leads_with_the_verdict_and_the_weakest_classes_and_stays_small(page):
    shown = re.sub(r"(?s)<details>.*?</details>", "", page)
    assert shown.count("<tr>") < 80 and len(page) < 300_000 and "<td>class 998</td>" in page
    leading = "Held for a person", "0.5000", "baseline 0.1250", "0.2500", "Label more.", "Against the champion"
    assert sorted(leading, key=shown.index) == list(leading)
    by_class = page.partition("By class")[2].partition("<h2>")[0]
    assert re.findall(r"<td>(class \d+)</td>", by_class) == NAMES[1:] and "class 700 <span" in shown
    assert "<td>0.1</td><td>0.02</td>" in page and '<th title="class 0"><span>class 0</span>' in page
    assert "<script>" not in page and "Scores from 0.6 are accepted." in page
    assert "kfvision promote &#39;models:/my pets/2&#39;" in page
    assert "9 test samples in 4 groups" in page and "3 more are left out" in page
    assert all(text in page for text in ("q.jpg", "c1, c2", "Copies across splits, left out: 1", "has another label"))


@pytest.mark.parametrize(("warnings", "colour"), [([], "promoted"), (["recall is 0"], "held")])
def test_a_promotion_is_green_only_without_a_warning(warnings, colour):
    summary = summary_of_a_run() | {"warnings": warnings, "per_class": {}}
    summary["gate"] |= {"outcome": "promoted", "overrule": None}
    assert re.findall(r'class="verdict (\w+)"><b>Promoted', render_report(summary, tiny_task(), [], [], [], {})) == [
        colour
    ]


def test_any_point_of_a_chart_can_be_read_off_its_axes():
    random = np.random.default_rng(0)
    for _ in range(300):
        steps = np.unique(random.integers(1, 10 ** random.integers(1, 7), 5))
        scale = 10.0 ** random.integers(-6, 6)
        values = scale * (random.normal() + random.normal(size=len(steps)) * random.choice([0, 0.01, 1]))
        chart = line_chart("", "", {"line": list(zip(steps.tolist(), values.tolist(), strict=True))}, least_x_step=1)
        points = np.array([point.split(",") for point in chart.lines["line"].split()], float)
        assert (points >= 0).all() and (points <= (220, 110)).all()
        for ticks, places, truth in ((chart.x_ticks, points[:, 0], steps), (chart.y_ticks, points[:, 1], values)):
            at, numbers = zip(*sorted((at, float(text.replace("k", "e3"))) for at, text in ticks), strict=True)
            assert 2 <= len(set(numbers)) == len(ticks) <= 6
            assert np.interp(places, at, numbers) == pytest.approx(truth, abs=np.ptp(numbers) / 500)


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
