"""Both widgets, in a real marimo editor."""

import pytest
from playwright.sync_api import expect

from tests.support.marimo_server import marimo_editor

CELLS = {
    "setup": "import nbkit\nfrom tests.support.scripted import saying\nllm = saying(*'hello', delay=0.1).llm()\n'set'",
    "explorer": "nbkit.explore(llm, llm.generate('x'))",
    "playground": "nbkit.playground(llm)",
}


@pytest.mark.extras
def test_answers_that_are_made_in_the_background_reach_the_page(tmp_path, browser):
    with marimo_editor(tmp_path, browser, CELLS) as editor:
        expect(editor.run("setup")).to_contain_text("set")
        explorer = editor.run("explorer")
        explorer.locator(".nbkit-text span").nth(1).click()
        explorer.get_by_label("Your own text").fill("Z")
        editor.page.keyboard.press("Enter")
        expect(explorer.locator(".nbkit-tree button")).to_have_count(2)
        expect(explorer.locator(".nbkit-text")).to_contain_text("hZ")
        expect(explorer.locator(".nbkit-status")).to_contain_text("Click a token")
        playground = editor.run("playground")
        playground.get_by_label("Your message").fill("Hi")
        editor.page.keyboard.press("Enter")
        expect(playground.locator(".nbkit-history")).to_contain_text("finished (eos)")
