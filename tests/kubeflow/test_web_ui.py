"""A newcomer's way through KFP's own pages, in Chromium."""

import os
import re
import shutil
from pathlib import Path

import pytest
from kubeflow.results import OVERRIDES, parameters
from mlflow import MlflowClient
from playwright.sync_api import expect, sync_playwright

from helpers import SHARED_DATA
from s3_server import upload

pytestmark = [pytest.mark.kubeflow, pytest.mark.browser]

_NO_CALLS_HOME = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture
def page(site):
    if "apiServerReady" not in site.health or site.kfp_namespace:
        pytest.skip("needs KF_PIPELINES_ENDPOINT to be the UI of a KFP without a login")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_NO_CALLS_HOME)
        page = browser.new_page(viewport={"width": 1900, "height": 1000})
        page.set_default_timeout(90_000)
        expect.set_options(timeout=90_000)
        yield page
        photograph(page, "last")


def photograph(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.wait_for_timeout(1500)
        page.screenshot(path=Path(folder, f"{name}.png"))


def test_a_run_from_the_form_ends_green_and_shows_its_results(site, page, folder, name, shapes):
    data = SHARED_DATA / "flowers" if SHARED_DATA.is_dir() else shapes
    overrides = [*OVERRIDES, "train.batch_size=64", "train.epochs=15"]
    given = parameters(upload(data, f"{folder}/photos"), folder, name, overrides)
    page.goto(f"{site.endpoint}/#/pipelines")
    page.get_by_text("kfvision", exact=True).click()
    page.get_by_text("Show Summary").click()
    expect(page.get_by_text("How many pods train together.")).to_be_visible()
    photograph(page, "pipeline")

    page.get_by_role("button", name="Create run").click()
    page.locator("#chooseExperimentBtn").click()
    page.get_by_role("dialog").get_by_text("kfvision", exact=True).click()
    page.locator("#useExperimentBtn").click()
    page.get_by_label("Run name").fill(f"Photos, on two pods ({name[-8:]})")
    for key, value in given.items():
        page.locator(f"#{key}").fill(str(value))
    photograph(page, "form")
    page.locator("#startNewRunBtn").click()
    page.wait_for_url(re.compile("runs/details"))
    run = site.run(re.search(r"runs/details/([\w-]+)", page.url)[1])
    assert run.finish() == "SUCCEEDED"
    (version,) = MlflowClient().search_model_versions(f"name = '{name}'")
    assert version.tags["kfvision.run"] == run.id
    page.reload()
    check_the_runs_page(page, version, classes=[path.name for path in data.iterdir() if path.is_dir()])


def check_the_runs_page(page, version, classes):
    expect(page.get_by_test_id("CheckCircleIcon")).to_have_count(2)
    page.get_by_test_id("expand-button").click()
    expect(page.get_by_test_id("CheckCircleIcon")).to_have_count(9)
    page.locator(".react-flow__controls-fitview").click()
    photograph(page, "steps")

    def open_tab(box, tab):
        page.get_by_text(box, exact=True).first.dispatch_event("click")  # the side panel may cover it
        page.get_by_text(tab, exact=True).click()

    open_tab("Train", "Logs")
    expect(page.get_by_text(re.compile(r"Training: (\d+)/\1, .* loss")).first).to_be_visible()
    photograph(page, "log")
    open_tab("metrics", "Visualization")
    shown = page.get_by_role("row").filter(has_text="top1").get_by_role("cell").last.inner_text()
    assert float(shown) == pytest.approx(MlflowClient().get_run(version.run_id).data.metrics["test_top1"], abs=1e-4)
    photograph(page, "metrics")
    open_tab("preview", "Visualization")
    expect(page.frame_locator("iframe").get_by_text("What prepare understood")).to_be_visible()
    photograph(page, "preview")
    open_tab("report", "Visualization")
    expect(page.frame_locator("iframe").get_by_text(f"{version.name}, version 1")).to_be_visible()
    photograph(page, "report")
    open_tab("confusion_matrix", "Visualization")
    for label in classes:
        expect(page.get_by_text(label, exact=True)).to_have_count(2)
    page.locator(".react-flow__controls-zoomout").click()
    page.mouse.move(500, 300)  # drags the graph out from under the panel
    page.mouse.down()
    page.mouse.move(100, 300, steps=5)
    page.mouse.up()
    photograph(page, "matrix")
