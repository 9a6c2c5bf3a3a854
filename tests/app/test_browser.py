"""The app and the reports, in headless Chromium. Set SCREENSHOTS to a folder to keep an image of each page."""

import os
import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest

import cb_transformers as cbt
from cb_transformers.app.guard import PASSWORD_VARIABLE, USER

from .. import tiny
from .. import tiny_vision as vision

pytestmark = pytest.mark.slow

NASTY = "<img src=x onerror=document.title=1> ${document.title=1} {{7*7}} $x$"
PASSWORD = "open sesame"
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        # Without a Chromium on the path, that of `playwright install chromium` is used.
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)


@pytest.fixture
def page(browser, request):
    """It fails its test if it ran users' markup, or asked another host for anything."""
    login = {"username": USER, "password": PASSWORD}
    page, foreign = browser.new_page(viewport={"width": 1200, "height": 700}, http_credentials=login), []

    def route(route):
        if urlsplit(route.request.url).hostname in (None, "127.0.0.1"):
            return route.continue_()
        foreign.append(route.request.url)
        route.abort()

    page.route("**/*", route)
    page.set_default_timeout(60_000)
    yield page
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{request.node.name}.png", full_page=True)
    assert (foreign, page.locator("img[src=x]").count()) == ([], 0)
    assert page.title() != "1"
    page.close()


@contextmanager
def opened(page, model):
    from cb_transformers.app import launch

    server, url, public_url = launch(model, "127.0.0.1", None, False, prevent_thread_lock=True, quiet=True)
    try:
        assert (urlsplit(url).hostname, public_url) == ("127.0.0.1", None)
        page.goto(url)
        yield page.locator("#answer")
    finally:
        server.get_blocks().close()


def heading(explanation):
    return f"{explanation.label} ({explanation.score:.1%})"


def test_moving_a_concept_changes_the_answer_for_a_text(page):
    model, text = tiny.scrambled(tiny.classifier()), f"soup {NASTY}"
    model.config.concept_names = [f"{NASTY} {name}" for name in tiny.CONCEPTS]
    before = cbt.explain(model, text)
    after = cbt.explain(model, text, intervene={before.concepts[0].name: 0})
    assert heading(before) != heading(after)
    with opened(page, model) as answer:
        page.get_by_role("button", name="Explain").click()
        answer.get_by_text("Enter a text first.").wait_for()
        page.get_by_label("Text").fill(text)
        page.get_by_role("button", name="Explain").click()
        answer.get_by_text(heading(before)).wait_for()
        assert text in answer.inner_text()
        page.get_by_label("range slider for Activation").fill("0")
        answer.get_by_text(heading(after)).wait_for()
        page.get_by_label("Concept to move").click()
        assert NASTY in page.get_by_role("option").first.inner_text()


def test_an_uploaded_image_is_explained_behind_a_login(page, tmp_path, monkeypatch):
    monkeypatch.setenv(PASSWORD_VARIABLE, PASSWORD)
    model = tiny.scrambled(vision.classifier())
    vision.image("sea", size=(200, 160)).save(file := tmp_path / "sea.png")
    with opened(page, model) as answer:
        page.locator("input[type=file]").set_input_files(file)
        page.locator("img[src*='sea.png']").wait_for()
        page.get_by_role("button", name="Explain").click()
        answer.get_by_text(heading(cbt.explain(model, file))).wait_for()


def test_a_generation_is_steered_and_then_explained(page, pretrained, tmp_path):
    model = cbt.CBLLMForCausalLM.from_backbone(pretrained, tiny.CONCEPTS)
    cbt.CBTrainer(model, tiny.arguments(tmp_path), train_dataset=tiny.topic_data(320)).train()
    model.config.concept_names[2] = NASTY
    model.bottleneck.strength.fill_(9)
    with opened(page, model.eval()) as answer:
        page.get_by_label("Turn on").click()
        page.get_by_role("option").last.click()
        page.get_by_label("Prompt").click()
        page.get_by_role("button", name="Generate").click()
        answer.get_by_text("set by you").first.wait_for()
        assert NASTY in answer.inner_text()
        assert page.get_by_label("Generated").input_value().split()[0] in tiny.WORDS["sky"]


def test_a_report_shows_its_plots_and_keeps_markup_as_text(page, tmp_path):
    model = tiny.scrambled(tiny.classifier())
    model.config.concept_names[0] = NASTY
    data = tiny.class_data(60).map(lambda row: {"text": f"{row['text']} {NASTY}"}).rename_column("sport", NASTY)
    cbt.audit(model, data, train_data=data).save_html(tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    assert page.get_by_text(NASTY, exact=True).count() > 1
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True, True]
    assert page.evaluate("document.documentElement.scrollWidth <= window.innerWidth")
