"""A newcomer's way through KFP's own pages, in Chromium."""

import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from kubeflow.results import OVERRIDES, parameters, versions
from s3_server import upload
from support import SHARED_DATA

pytestmark = [pytest.mark.kubeflow, pytest.mark.browser]

_NO_CALLS_HOME = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture
def page(site):
    if "apiServerReady" not in site.health or site.kfp_namespace:
        pytest.skip("needs KF_PIPELINES_ENDPOINT to be the UI of a KFP without a login")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_NO_CALLS_HOME)
        page = browser.new_page(viewport={"width": 1500, "height": 1000})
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
    given = parameters(upload(data, f"{folder}/photos"), folder, name, [*OVERRIDES, "train.batch_size=64"])
    page.goto(f"{site.endpoint}/#/pipelines")
    page.get_by_role("link", name="kfvision", exact=True).click()
    page.get_by_role("button", name="Show Summary").click()
    expect(page.get_by_text("How many pods train together.")).to_be_visible()
    photograph(page, "pipeline")

    page.get_by_role("button", name="Create run").click()
    for key, value in given.items():
        page.locator(f"#{key}").fill(str(value))
    photograph(page, "form")
    page.locator("#startNewRunBtn").click()
    page.wait_for_url(re.compile("runs/details"))
    run = site.run(re.search(r"runs/details/([\w-]+)", page.url)[1])
    assert run.finish() == "SUCCEEDED"
    assert versions(name)[0]["run"] == run.id
    check_the_runs_page(site, page, run.id, name)


def check_the_runs_page(site, page, run_id, name):
    page.goto(f"{site.endpoint}/#/runs/details/{run_id}")
    page.reload()
    expect(page.get_by_text("Clean up")).to_be_visible()
    photograph(page, "run")
