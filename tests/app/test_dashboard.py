"""End-to-end tests of the dashboard, in headless Chromium."""

import json
import os
import re
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.server import CLASSIFICATION_CSV, FAST_HYPERPARAMETERS, JOBS_PATH, LONG_RUN_HYPERPARAMETERS, Service

XSS_LABEL = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("google-chrome")
    if not executable and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-quic", "--disable-gpu"])


@pytest.fixture
def page(browser):
    """A page that fails the test on a script error, a dialog other than `confirm`, or a non-loopback request."""
    page = browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()
    errors = []

    def handle_dialog(dialog):
        if dialog.type == "confirm":
            dialog.accept()
        else:
            errors.append(dialog.message)

    def check_request_url(request):
        if not request.url.startswith("http://127.0.0.1:"):
            errors.append(request.url)

    page.on("pageerror", lambda error: errors.append(error.message))
    page.on("dialog", handle_dialog)
    page.on("request", check_request_url)
    yield page
    assert not errors
    page.context.close()


def assert_fits_mobile_viewport(page):
    page.set_viewport_size({"width": 375, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 375")
    page.set_viewport_size({"width": 1280, "height": 800})


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def test_dashboard_signs_in_trains_predicts_and_rolls_back(page, tmp_path, checkpoints):
    with Service(tmp_path / "home", model_dir=checkpoints, api_key="secret", allowed_bases="none") as service:
        page.goto(f"{service.url}/#/models")
        for key, expected_text in (("wrong", "That key is wrong"), ("secret", "No models yet")):
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            expect(page.get_by_text(expected_text)).to_be_visible()

        page.get_by_role("link", name="Train a model").click()
        content = CLASSIFICATION_CSV.replace("\n", ",x\n").replace("label,x", "label,category")
        content = content.replace("apple", XSS_LABEL)
        page.locator("[type=file]").set_input_files({"name": "pets.csv", "mimeType": "", "buffer": content.encode()})
        expect(page.get_by_role("alert")).to_contain_text("could be the target")
        page.get_by_label("It predicts the column").select_option(label="label")
        expect(page.get_by_role("alert")).to_contain_text("FINETUNE_ALLOWED_BASES")
        page.get_by_text("More settings").click()
        for label, value in (("Base model", "tiny-bert"), ("Epochs", "4"), ("Learning rate", "0.003")):
            page.get_by_label(label).fill(value)
            page.keyboard.press("Tab")
            expect(get_button(page, "Start training")).to_be_enabled()
        expect(page.get_by_text("4 labels")).to_be_visible()
        expect(page.get_by_role("cell", name=XSS_LABEL).first).to_be_visible()
        assert_fits_mobile_viewport(page)

        get_button(page, "Start training").click()
        expect(page.get_by_role("link", name="See the results")).to_be_visible()
        expect(page.locator(".chart .scatterlayer .trace")).to_have_count(4)
        assert_fits_mobile_viewport(page)
        page.get_by_role("link", name="See the results").click()
        expect(page.locator(".matrix").get_by_role("rowheader", name=XSS_LABEL)).to_be_visible()
        assert_fits_mobile_viewport(page)
        page.get_by_role("link", name="Card").click()
        expect(page.locator(".document").get_by_role("cell", name=XSS_LABEL)).to_be_visible()
        assert_fits_mobile_viewport(page)

        service.train(CLASSIFICATION_CSV, model="tiny-bert", suffix="pets", hyperparameters=FAST_HYPERPARAMETERS)
        page.get_by_role("link", name="Try it").click()
        page.get_by_label("Text").fill("fruit fruit 'n $HOME")
        page.keyboard.press("Control+Enter")
        expect(page.locator(".figures b")).to_have_text([XSS_LABEL, "apple"])
        expect(page.locator("mark").first).to_have_text("fruit")
        assert_fits_mobile_viewport(page)
        page.get_by_label("Copy the curl call").click()
        curl_command = page.evaluate("navigator.clipboard.readText()")
        environment = os.environ | {"FINETUNE_API_KEY": "secret"}
        response = json.loads(subprocess.check_output(["sh", "-c", curl_command], env=environment))
        assert response == service.classify("pets:1", "fruit fruit 'n $HOME")

        page.get_by_role("link", name="Versions").click()
        for label, version in (("Promote", "pets:2"), ("Roll back to this", "pets:1")):
            get_button(page, label).click()
            expect(page.get_by_role("columnheader", name=f"{version} production")).to_be_visible()
            assert service.classify("pets", "ten")["model"] == version


def test_dashboard_pauses_resumes_and_cancels_job(page, service):
    file_id = service.upload_text(CLASSIFICATION_CSV)
    job = service.submit(file_id, model="tiny-bert", suffix="endless", hyperparameters=LONG_RUN_HYPERPARAMETERS)
    try:
        page.goto(f"{service.url}/#/jobs")
        page.get_by_role("link", name="endless").click()
        expect(page.get_by_role("status")).to_have_text(re.compile("About .* left"))
        for label, status in (("Pause", "paused"), ("Resume", "running"), ("Cancel", "cancelled")):
            get_button(page, label).click()
            expect(page.locator("h1 .badge")).to_have_text(status)
    finally:
        service.http.post(f"{JOBS_PATH}/{job['id']}/cancel")
    page.goto(f"{service.url}/#/models/nothing")
    expect(page.get_by_role("alert")).to_contain_text("no model 'nothing'")


def test_dashboard_streams_output_of_version_and_base_model(page, service, generation_job):
    page.goto(f"{service.url}/#/models/echoes/try")
    page.get_by_label("Text").fill("tick")
    get_button(page, "Run").click()
    expect(page.locator(".text").first).to_have_text("tock 茶🙂 tock")
    expect(page.locator("section", has_text="distilgpt2, untuned").locator(".text")).not_to_be_empty()


def test_system_page_shows_the_fast_paths(page, service):
    page.goto(f"{service.url}/#/system")
    expect(page.get_by_role("heading", name="Fast paths")).to_be_visible()
    expect(page.get_by_role("row", name="CUDA graphs")).to_be_visible()
    assert_fits_mobile_viewport(page)
