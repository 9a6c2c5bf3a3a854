"""The app and the reports, in headless Chromium. Set SCREENSHOTS to a folder to keep an image of each page."""

import os
import shutil
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import torch
from playwright.sync_api import expect, sync_playwright

import cb_transformers as cbt
from cb_transformers.app.guard import PASSWORD_VARIABLE, USER

from .. import tiny
from .. import tiny_vision as vision
from ..tasks.test_corrections import FOOD, found
from .test_pages import heading

pytestmark = pytest.mark.slow

NASTY = "<img src=x onerror=document.title=1> ${document.title=1} {{7*7}} $x$"
PASSWORD = "open sesame"
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        # Without a Chromium on the path, that of `playwright install chromium` is used.
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)


@pytest.fixture
def page(browser, request):
    """It fails its test if a script failed, or it ran users' markup, or asked another host for anything."""
    login = {"username": USER, "password": PASSWORD}
    page, foreign = browser.new_page(viewport={"width": 1200, "height": 700}, http_credentials=login), []

    def route(route):
        if urlsplit(route.request.url).hostname in (None, "127.0.0.1"):
            return route.continue_()
        foreign.append(route.request.url)
        route.abort()

    page.route("**/*", route)
    page.on("pageerror", foreign.append)
    page.set_default_timeout(60_000)
    expect.set_options(timeout=30_000)
    yield page
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{request.node.name}.png", full_page=True)
    assert (foreign, page.locator("img[src=x]").count()) == ([], 0)
    assert page.title() != "1"
    page.close()


@pytest.fixture
def visit(page, serve):
    def visit(*arguments, **options):
        client = serve(*arguments, **options)
        page.goto(str(client.base_url))
        return client

    return visit


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def enter(page, text):
    page.get_by_label("Text", exact=True).fill(text)
    press(page, "Explain")


def shows(page, explanation):
    expect(page.locator("#answer h3")).to_have_text(heading(explanation))
    expect(page.locator("#state")).to_be_empty()


def slowed(module, seconds):
    """Each pass waits, for the next of `seconds` or else the last."""
    seconds = list(seconds)
    module.register_forward_pre_hook(lambda *_: time.sleep(seconds.pop(0) if seconds[1:] else seconds[0]))


def classifier():
    return tiny.scrambled(tiny.classifier()).eval()


def is_cut_off(page):
    """Whether any text lies beyond the window, or beyond a box that hides it."""
    return page.evaluate(
        """() => [...document.querySelectorAll("html, .panel, .cbt-grid, .scrolling")]
            .some(each => each.scrollWidth > each.clientWidth + 1)"""
    )


@pytest.mark.parametrize("width", [390, 700, 900, 1100, 1280])
def test_the_reasons_fit_the_window_with_a_long_link_and_markup_in_the_text(width, page, visit):
    model, text = classifier(), f"soup {NASTY} https://example.invalid/{'a' * 300}"
    model.config.concept_names = [f"{NASTY} {name}" for name in tiny.CONCEPTS]
    page.set_viewport_size({"width": width, "height": 800})
    visit(model)
    enter(page, text)
    shows(page, cbt.explain(model, text))
    assert text in page.locator("#answer").inner_text()
    assert NASTY in page.get_by_role("option").first.inner_text()
    assert not is_cut_off(page)


def test_changes_are_recorded_as_made_while_a_slow_model_shows_that_it_is_busy(page, visit):
    expected = cbt.explain(classifier(), "soup", intervene={"sport": 0})
    slowed((model := classifier()).bottleneck.head, [0.7])
    visit(model)
    enter(page, "soup")
    page.get_by_label("Concept to move").select_option("0")
    for value in ("0.34", "0.01", "0"):
        page.get_by_role("slider").fill(value)
    expect(page.get_by_role("status")).to_have_text("Deciding…")
    page.get_by_label("Concept to move").select_option("1")
    shows(page, expected)
    expect(page.locator("#answer")).to_contain_text("Set by you: “sport” at 0.")
    expect(page.get_by_role("listitem").filter(has_text="→")).to_have_count(1)


def test_changes_and_a_slow_answer_do_not_outlive_their_text(page, visit):
    first, moved = (cbt.explain(classifier(), "rain", intervene=each) for each in ({}, {"food": 1}))
    visit(model := classifier())
    enter(page, "soup")
    page.get_by_label("Concept to move").select_option("0")
    page.get_by_role("slider").fill("0")
    page.get_by_label("Text", exact=True).fill("goal")
    expect(page.get_by_role("slider")).to_be_hidden()
    expect(page.locator("#answer")).to_be_empty()

    slowed(model.backbone, [2, 0])
    with page.expect_request("**/text"):
        press(page, "Explain")
    page.wait_for_timeout(300)
    enter(page, "rain")
    shows(page, first)
    page.wait_for_timeout(2500)
    shows(page, first)
    page.get_by_label("Concept to move").select_option("1")
    page.get_by_role("slider").fill("1")
    shows(page, moved)


def test_a_picture_has_its_own_answer_or_its_own_error_behind_a_login(page, visit, tmp_path, monkeypatch):
    monkeypatch.setenv(PASSWORD_VARIABLE, PASSWORD)
    model = tiny.scrambled(vision.classifier()).eval()
    vision.image("sea", size=(200, 160)).save(file := tmp_path / "sea.png")
    expected = cbt.explain(model, file)
    slowed(model.backbone, [1])
    visit(model)
    for name, content in {"words.jpg": b"words", "empty.png": b"", "cut.png": file.read_bytes()[:60]}.items():
        page.get_by_label("Image").set_input_files({"name": name, "mimeType": "image/png", "buffer": content})
        expect(page.get_by_role("status")).to_contain_text(f"he image {name}")
        assert page.locator("#answer").inner_text() == ""
        page.get_by_label("Image").set_input_files(file)
        shows(page, expected)
    page.get_by_label("Image").set_input_files({"name": "new.png", "mimeType": "", "buffer": file.read_bytes()})
    assert page.locator("#answer").inner_text() == ""


def test_one_change_is_reset_or_undone_and_a_bad_number_changes_nothing(page, visit):
    visit(model := classifier())
    press(page, "Explain")
    expect(page.get_by_role("status")).to_have_text("Enter a text first.")
    enter(page, "soup")
    number = page.get_by_role("spinbutton")
    for concept in "012":
        page.get_by_label("Concept to move").select_option(concept)
        number.fill("0.25")
    press(page, "Reset")
    read = model(**tiny.batch(model, ["soup"])).concepts[0, 2].item()
    assert float(number.input_value()) == float(page.get_by_role("slider").input_value()) == round(read, 2)
    press(page, "Undo sport")
    shows(page, expected := cbt.explain(model, "soup", intervene={"food": 0.25}))

    page.get_by_label("Concept to move").select_option("1")
    for typed in ("7", "", "-1"):
        number.fill(typed)
        expect(page.get_by_role("alert")).to_have_text("Enter a number from 0 to 1. It stays at 0.25.")
        number.blur()
        expect(number).to_have_value("0.25")
        shows(page, expected)
    number.clear()
    number.press_sequentially("0.05")
    shows(page, cbt.explain(model, "soup", intervene={"food": 0.05}))


def test_words_are_whole_an_error_speaks_of_the_text_and_the_slider_shows_focus(page, visit, monkeypatch):
    monkeypatch.setattr(tiny, "VOCABULARY", [*tiny.VOCABULARY[:-1], "hasn't"])
    visit(classifier())
    enter(page, "hasn't")
    expect(page.locator("td[data-name='raised by']").first).to_have_text("hasn't")
    page.get_by_label("Concept to move").focus()
    page.keyboard.press("Tab")
    expect(page.get_by_role("slider")).to_have_css("outline-style", "solid")
    page.get_by_label("Text", exact=True).evaluate("box => box.value = 'a b '.repeat(250001)")
    press(page, "Explain")
    expect(page.get_by_role("status")).to_have_text("The text is longer than the limit of 1,000,000 characters.")


def test_a_model_that_would_end_at_once_writes_and_explains_all_that_was_set(page, visit, writer):
    writer.config.concept_names[2] = NASTY
    ending = 100.0 * (torch.arange(len(tiny.VOCABULARY)) == tiny.END)
    writer.lm_head.register_forward_hook(lambda module, inputs, logits: logits + ending)
    visit(writer)
    for name, setting in {"sport": "Off", "food": "Off", NASTY: "On"}.items():
        page.get_by_role("radiogroup", name=name).get_by_label(setting).check()
    press(page, "Generate")
    expect(page.locator("#answer h3")).to_contain_text([f"{NASTY} (you turned it on", *["(you turned it off"] * 2])
    expect(page.locator("#answer")).to_contain_text("“pushed” marks the tokens")
    assert page.locator("#written").inner_text().split()[0] in tiny.WORDS["sky"]


def test_a_second_tab_is_told_that_it_waits_and_stopping_the_first_lets_it_write(page, visit, writer, browser):
    writer.generation_config.suppress_tokens = [tiny.END]
    slowed(writer.lm_head, [0.5])
    client, other = visit(writer), browser.new_page()
    other.goto(str(client.base_url))
    press(page, "Generate")
    expect(page.get_by_role("status")).to_contain_text("Writing…")
    press(other, "Generate")
    expect(other.get_by_role("status")).to_contain_text("Waiting")
    press(page, "Stop")
    expect(page.get_by_role("status")).to_have_text("Stopped.")
    expect(other.get_by_role("status")).to_contain_text("Writing…", timeout=10_000)
    other.close()


def test_an_expert_marks_reasons_edits_concepts_retrains_and_saves(page, visit, folder):
    page.set_viewport_size({"width": 390, "height": 800})
    visit(model := cbt.load_model(folder / "model"), folder / "rows.csv")
    expect(page.locator("header")).to_contain_text("of the decisions are named, in 150 rows")
    example = page.locator(".example").first
    example.click()
    shows(page, cbt.explain(model, example.inner_text()))

    page.get_by_role("link", name="Reasons").click()
    page.get_by_role("link", name="All 50 examples").first.click()
    expect(wrong := page.get_by_role("button", name="Wrong")).to_have_count(20)
    for each in wrong.all():
        each.click()
    expect(page.locator("#pending")).to_have_text("20 marks to learn.")
    page.reload()
    expect(page.get_by_role("button", name="Wrong", pressed=True)).to_have_count(20)
    assert not is_cut_off(page)

    page.get_by_role("link", name="Concepts").click()
    expect(page.locator("#view")).to_contain_text("It favors indoors")
    page.get_by_label("A new concept").fill(NASTY)
    press(page, "Add")
    page.get_by_role("group", name=NASTY).get_by_role("button", name="Remove").click()
    expect(page.get_by_role("group", name=NASTY)).to_be_hidden()
    press(page, "Retrain")
    expect(page.get_by_role("progressbar")).to_be_visible()
    press(page, "Cancel")
    expect(page.locator("#news")).to_have_text("Retraining was canceled.")
    press(page, "Retrain")
    page.get_by_role("heading", name="What changed").wait_for(timeout=240_000)

    missed = page.get_by_role("article").first
    missed.get_by_label("A concept that it missed").focus()
    missed.get_by_label("A concept that it missed").select_option(label="sky")
    missed.get_by_role("button", name="Add").click()
    expect(missed.get_by_role("group", name="sky").get_by_role("button", pressed=True)).to_have_text("Right")
    assert not is_cut_off(page)
    press(page, "Save")
    expect(page.locator("#news")).to_contain_text("Saved")
    assert not found(cbt.load_model(Path("model-corrected")), FOOD, "food").any()


def test_an_expert_sees_maps_and_marks_a_grid_of_images(page, visit, photos):
    page.set_viewport_size({"width": 390, "height": 800})
    visit(cbt.load_model(photos / "model"), photos / "photos")
    page.locator(".example").first.click()
    expect(page.locator("#answer img").last).to_be_visible()

    page.get_by_role("link", name="Concepts").click()
    page.get_by_role("group", name="white foam").get_by_role("link", name="Mark images").click()
    expect(wrong := page.get_by_role("button", name="Wrong")).to_have_count(20)
    wrong.first.click()
    expect(page.locator("#pending")).to_have_text("1 mark to learn.")
    expect(page.locator("#view img").first).to_have_js_property("naturalWidth", 20)
    assert not is_cut_off(page)


def test_a_report_shows_its_plots_and_keeps_markup_as_text(page, tmp_path):
    model = tiny.scrambled(tiny.classifier())
    model.config.concept_names[0] = NASTY
    data = tiny.class_data(60).map(lambda row: {"text": f"{row['text']} {NASTY}"}).rename_column("sport", NASTY)
    cbt.audit(model, data, train_data=data).save_html(tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    assert page.get_by_text(NASTY, exact=True).count() > 1
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True, True]
    assert page.evaluate("document.documentElement.scrollWidth <= window.innerWidth")
