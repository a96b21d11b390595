"""Saved pages, in a real browser."""

from dataclasses import replace

import pytest

import nbkit
from tests.support import saved
from tests.support.hostile import HOSTILE
from tests.support.scripted import saying

_LOOK = """() => ({
    overflow: matchMedia("print").matches ? 0 : document.documentElement.scrollWidth - innerWidth,  // paper is wider
    scripts: document.scripts.length,
    broken: [...document.images].filter(image => !image.naturalWidth).length,
    light: getComputedStyle(document.documentElement).backgroundColor == 'rgb(255, 255, 255)',
    shown: !!document.querySelector('main, section').innerText.trim(),
})"""


@pytest.fixture
def page(browser):
    context = browser.new_context(viewport={"width": 400, "height": 700}, offline=True)
    yield context.new_page()
    context.close()


def opened(page, result, path):
    result.save(path)
    page.goto(path.as_uri())
    return page.inner_text("body")


def test_every_page_is_whole_by_itself_and_fits_a_phone_in_both_themes(page, tmp_path):
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    for name, result in saved.results().items():
        assert f"nbkit {nbkit.__version__}" in opened(page, result, tmp_path / f"{name}.html")
        for scheme, media, light in (("light", "screen", True), ("dark", "screen", False), ("dark", "print", True)):
            page.emulate_media(color_scheme=scheme, media=media)
            if (look := page.evaluate(_LOOK)) != {
                "overflow": 0,
                "scripts": 0,
                "broken": 0,
                "light": light,
                "shown": True,
            }:
                complaints.append((name, scheme, media, look))
    assert complaints == []
    assert [url for url in requests if not url.endswith(".html") and not url.startswith("data:")] == []


def test_a_page_has_the_prompt_the_settings_and_the_model_as_text(page, tmp_path):
    text = " ".join(HOSTILE[:8])
    llm = saying(
        "<think>", "Pondering.", "</think>", "Yes", chat_template="{% for m in messages %}{{ m.content }}{% endfor %}"
    ).llm()
    answer = llm.generate(f"prompt {text}", system=f"system {text}", stop=HOSTILE[0], temperature=0.3, seed=77)
    answer = replace(answer, model=nbkit.ModelInfo(source=f"source {text}", backend=HOSTILE[0], revision="abc123"))
    shown = opened(page, answer, tmp_path / "a.html")
    wanted = [f"{name} {text}" for name in ("prompt", "system")] + [f"source\tsource {text}", "temperature\t0.3"]
    assert [each for each in [*wanted, "seed\t77", "abc123"] if each not in shown] == []
    assert page.locator("img, #x, [title=y]").count() == 0
    assert "Pondering." not in shown
    page.emulate_media(media="print")
    assert "Pondering." in page.inner_text("body")


def test_an_experiments_page_says_what_differs_between_its_runs(page, tmp_path):
    shown = opened(page, saved.results()["experiment"], tmp_path / "a.html")
    assert "terse\n{{text}}\npolite\nPlease: {{text}}" in shown
    assert shown.count('choices\t["12", "34"]') == 1
