"""The explorer and the playground, in JupyterLab with a real model."""

import re

from playwright.sync_api import expect

from tests.support.hostile import HOSTILE
from tests.support.reference import QUESTION, SMOL

LOAD = f"%load_ext nbkit\nimport nbkit\n%model {SMOL} --backend llama_cpp --as llm"


def printed(notebook, index):
    notebook.run(index)
    expect(notebook.output(index)).not_to_be_empty()
    return notebook.output(index).inner_text().strip()


def test_click_slide_branch_and_read_the_branch_from_python(lab):
    read = "print(_explorer.parents, repr(_explorer.generation.text), [g.tokens[3].text for g in _explorer.branches])"
    with lab.notebook(
        "explore.ipynb", [LOAD, f"%%generate -t 0 -n 24 --explore\n{QUESTION}", read], height=1300
    ) as notebook:
        notebook.run(0, 1)
        explorer, keyboard = notebook.output(1).locator(".nbkit-explorer"), notebook.page.keyboard
        tokens, rows = explorer.locator(".nbkit-text span"), explorer.locator(".nbkit-rows:not(.nbkit-stale) button")
        tokens.nth(3).click()
        expect(rows.first).to_contain_text("␣blue")
        drawn = rows.nth(1).locator(".nbkit-drawn")
        expect(drawn).to_have_text("0")
        explorer.get_by_label("temperature").fill("2")
        expect(drawn).to_have_text(re.compile(r"\d%"))
        assert drawn.locator(".nbkit-fill").bounding_box()["width"] > 1

        second = rows.nth(1).locator(".nbkit-label").inner_text().replace("␣", " ")
        rows.nth(1).click()
        expect(explorer.locator(".nbkit-tree button")).to_have_count(2)
        expect(explorer.locator(".nbkit-status")).to_contain_text("Click a token")
        expect(explorer.locator(".nbkit-text")).to_contain_text(f"The sky is{second}")

        for key in ["Home", "ArrowRight", "ArrowRight", "ArrowRight", "ArrowRight", "Enter"]:
            keyboard.press(key)
        expect(rows.first).to_be_focused()
        keyboard.press("ArrowDown")
        keyboard.press("Enter")
        expect(explorer.locator(".nbkit-tree button")).to_have_count(3)
        expect(explorer.locator(".nbkit-status")).to_contain_text("Click a token")

        explorer.get_by_role("button", name="original").click()
        expect(tokens.nth(3)).to_have_text(" blue")
        tokens.nth(3).click()
        explorer.get_by_label("Your own text").fill(" green")
        keyboard.press("Enter")
        expect(explorer.locator(".nbkit-tree button")).to_have_count(4)
        expect(explorer.locator(".nbkit-status")).to_contain_text("Click a token")
        shown = explorer.locator(".nbkit-text").text_content()
        assert (
            printed(notebook, 2)
            == f"[(None, 0), (0, 3), (1, 4), (0, 3)] {shown!r} {[' blue', second, second, ' green']}"
        )


def test_four_thousand_tokens_of_hostile_text_stay_text(lab):
    setup = f"""import nbkit
from tests.support.scripted import saying
llm = saying(*{HOSTILE!r}, repeat=True).llm()
nbkit.explore(llm, llm.generate("x", max_tokens=4000))"""
    with lab.notebook("long.ipynb", [setup]) as notebook:
        notebook.run(0)
        expect(notebook.output(0).locator(".nbkit-text span")).to_have_count(4000)
        notebook.output(0).locator(".nbkit-text").press("End")
        expect(notebook.output(0).locator(".nbkit-rows")).to_contain_text("</script><b␣id=x>")
        assert notebook.page.locator("#x, .nbkit-explorer img, .nbkit-explorer mjx-container").count() == 0
        assert "Original answer" in str(notebook.save().cells[0].outputs)


def test_stop_works_mid_answer_in_the_playground(lab):
    cells = [
        LOAD,
        "play = nbkit.playground(llm)\nplay",
        "g, = play.generations; print(g.stop_reason, play.chat[1]['content'] == g.text)",
    ]
    with lab.notebook("play.ipynb", cells, height=1300) as notebook:
        notebook.run(0, 1)
        playground = notebook.output(1)
        playground.get_by_placeholder("drawn for each answer").fill("1")
        playground.get_by_placeholder("Your message").fill("Write a very long story about a lighthouse.")
        playground.get_by_role("button", name="Send").click()
        expect(playground).to_contain_text(re.compile("tokens/s · generating"))
        playground.get_by_role("button", name="Stop").click()
        expect(playground).to_contain_text("interrupted (user)")
        expect(playground).to_contain_text("prefill")
        playground.get_by_role("button", name="Copy as a cell").click()
        expect(playground.locator(".nbkit-copied")).to_contain_text(
            re.compile("%%generate llm .*--seed 1\nWrite a very")
        )
        assert printed(notebook, 2) == "user True"
