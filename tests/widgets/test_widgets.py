"""The explorer, and what both widgets leave in a notebook, in JupyterLab."""

import re

from playwright.sync_api import expect

from tests.support.hostile import HOSTILE
from tests.support.kernel import Kernel
from tests.support.lab import BUSY
from tests.support.puppet import PUPPET, say
from tests.support.reference import QUESTION, SMOL

LOAD = f"%load_ext nbkit\nimport nbkit\n%model {SMOL} --backend llama_cpp --as llm"


def branch(explorer, at, text):
    """Type a branch, and wait for its end."""
    expect(explorer.locator(".nbkit-text")).not_to_be_empty()
    before = explorer.locator(".nbkit-tree button").count()
    type_own(explorer, at, text)
    expect(explorer.locator(".nbkit-tree button")).to_have_count(before + 1)
    expect(explorer.locator(".nbkit-status")).to_contain_text("Click a token")


def type_own(explorer, at, text):
    explorer.locator(".nbkit-text span").nth(at).click()
    explorer.get_by_label("Your own text").click()
    explorer.page.keyboard.press("ControlOrMeta+A")
    explorer.page.keyboard.type(text + "\n")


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
        last_layer = explorer.locator(".nbkit-layers .nbkit-number").first
        expect(last_layer).to_have_text(rows.first.locator(".nbkit-raw").inner_text().strip())
        expect(explorer.locator(".nbkit-strongest")).to_contain_text("first token")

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
        explorer.get_by_label("Your own text").click()
        keyboard.type(" green\n")
        expect(explorer.locator(".nbkit-tree button")).to_have_count(4)
        expect(explorer.locator(".nbkit-status")).to_contain_text("Click a token")
        shown = explorer.locator(".nbkit-text").text_content()
        assert (
            notebook.printed(2)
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


def test_typing_takes_the_keys_that_are_shortcuts_elsewhere(lab):
    cells = [PUPPET, "ex = nbkit.explore(llm, llm.generate('x', seed=0))\nex", "print(repr(ex.generation.text))"]
    with lab.notebook("keys.ipynb", cells) as notebook:
        notebook.run(0, 1)
        explorer, keyboard = notebook.output(1).locator(".nbkit-explorer"), notebook.page.keyboard
        explorer.locator(".nbkit-text span").nth(1).click()
        own = explorer.get_by_label("Your own text")
        own.click()
        # Add, delete, cut, paste, undo, change the type of a cell, move, interrupt and restart.
        keyboard.type(" a b dd x v z m y 1 j k ii 00 M!")
        for key in ["Backspace", "Home", "ArrowRight", "Delete", "A", "End", "ArrowUp", "End"]:
            keyboard.press(key)
        expect(own).to_have_value(typed := " A b dd x v z m y 1 j k ii 00 M")
        keyboard.press("Shift+Enter")
        expect(explorer.locator(".nbkit-ending")).to_contain_text("32 tokens")
        for focused in (explorer.locator(".nbkit-text"), explorer.get_by_role("button").last):
            focused.press_sequentially("abddxm")
        assert notebook.printed(2) == repr("T" + typed)
        saved = notebook.save()
    assert [(cell.source, cell.execution_count) for cell in saved.cells] == list(zip(cells, (1, 2, 3), strict=True))


def test_the_explorer_shows_why_a_branch_ended_an_error_and_a_busy_kernel(lab):
    cells = [PUPPET, "nbkit.explore(llm, llm.generate('x', seed=0, max_tokens=20))", BUSY, "llm.close()"]
    with lab.notebook("states.ipynb", cells, height=1300) as notebook:
        notebook.run(0, 1)
        explorer = notebook.output(1).locator(".nbkit-explorer")
        ending, status = explorer.locator(".nbkit-ending"), explorer.get_by_role("status")
        original = explorer.get_by_role("button", name="original")
        expect(ending).to_contain_text("finished (eos)")
        branch(explorer, 1, "(endless)")
        expect(ending).to_contain_text("cut off at max_tokens")
        branch(explorer, 1, "(fail late)")
        expect(ending).to_contain_text(re.compile(r"on fire.*failed \(error\)", re.S))
        original.click()
        expect(ending).to_contain_text("finished (eos)")
        expect(explorer).not_to_contain_text("on fire")

        type_own(explorer, 1, "x" * 300)
        expect(status).to_contain_text("context")
        expect(explorer.get_by_label("Your own text")).to_have_value("x" * 300)
        explorer.locator(".nbkit-text span").nth(2).click()
        expect(status).to_contain_text("Token 2. Pick")

        type_own(explorer, 1, "(hang)")
        expect(explorer.locator(".nbkit-text")).to_contain_text("T(hang)")
        explorer.get_by_role("button", name="Stop").click()
        expect(ending).to_contain_text("interrupted (user)")
        (lab.folder / "go on").touch()

        with notebook.kernel_busy(2):
            original.click()
            expect(status).to_contain_text("The kernel is busy")
        expect(status).to_contain_text("Click a token")
        expect(explorer.locator(".nbkit-text")).to_have_text("Turn 1.")

        notebook.run(3)
        explorer.locator(".nbkit-text span").nth(2).click()
        expect(status).to_contain_text("has been closed")


def test_branches_and_a_chat_outlive_the_page_the_widget_and_the_kernel(lab):
    cells = [
        f"%load_ext nbkit\n{PUPPET}\nplay = nbkit.playground(llm)",
        "%%generate llm --seed 0 --explore\nx",
        "play",
        "_explorer.close()",
    ]

    def check(page, *texts):
        expect(page.locator(".nbkit-widget")).to_have_count(0)
        for text in texts:
            expect(page.get_by_text(text, exact=True).locator("visible=true").first).to_be_visible()
        expect(page.locator("body")).not_to_contain_text(re.compile("model not found|Loading widget"))

    with lab.notebook("kept.ipynb", cells, height=1800) as notebook:
        notebook.run(0, 1, 2)
        explorer, playground = notebook.page.locator(".nbkit-explorer"), notebook.page.locator(".nbkit-playground")
        branch(explorer, 1, "wig")
        say(playground, "First question")
        expect(notebook.output(2).get_by_text("First question").locator("visible=true")).to_have_count(1)
        with notebook.page.expect_response(lambda reply: reply.request.method == "PUT" and "kept.ipynb" in reply.url):
            notebook.page.keyboard.press("ControlOrMeta+S")  # from inside the widget
        assert "First question" in notebook.path.read_text()

        lab.load(notebook, kernel=True)  # from here on, the page hears of no display update
        branch(explorer, 2, "ine")
        say(playground, "Second question")
        assert "Second question" in str(notebook.save().cells[2].outputs)
        notebook.run(2, 3)
        expect(notebook.cell(2).locator(".jp-InputPrompt")).to_contain_text("4")
        expect(explorer).to_have_count(0)
        say(playground, "Third question")
        notebook.shut_down()
        kept = ["Twig", "Twine", "Branch 2, from branch 1 at token 2: ine", "First question", "Turn 3."]
        check(notebook.page, *kept)
        notebook.save()
    assert "widget" not in notebook.path.read_text()
    with lab.notebook("kept.ipynb", height=1800) as notebook:
        check(notebook.page, *kept)
    with lab.exported("kept.ipynb") as page:
        check(page, *kept)


def test_a_new_widget_replaces_the_old_and_a_restart_leaves_it_static(lab):
    with lab.notebook("again.ipynb", [PUPPET, "nbkit.playground(llm)"], height=1300) as notebook:
        notebook.run(0, 1)
        playground = notebook.page.locator(".nbkit-playground")
        say(playground, "Old")
        notebook.run(1)
        expect(playground.locator(".nbkit-history")).to_be_empty()
        say(playground, "New")
        notebook.page.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.session.kernel.restart()")
        expect(playground).to_have_count(0)
        expect(notebook.output(1).get_by_text("Turn 1.")).to_be_visible()
        saved = str(notebook.save().cells[1].outputs)
    assert ("New" in saved, "Old" in saved, "widget" in saved) == (True, False, False)


def test_inside_another_widget_it_is_drawn_as_other_front_ends_draw_it(lab):
    nested = "import ipywidgets\nipywidgets.VBox([nbkit.explore(llm, llm.generate('x', seed=0))])"
    with lab.notebook("nested.ipynb", [PUPPET, nested]) as notebook:
        notebook.run(0, 1)
        branch(explorer := notebook.output(1).locator(".nbkit-explorer"), 1, "wig")
        expect(explorer.locator(".nbkit-text")).to_have_text("Twig")


def test_any_front_end_is_sent_static_output_when_a_widget_closes():
    with Kernel() as kernel:
        cell = kernel.check(f"{PUPPET}\nex = nbkit.explore(llm, llm.generate('x', seed=0))\ndisplay(ex)\nex.close()")
        assert "widget-view" in str(cell.frames[0]["content"]["data"])
        for shown in (cell, kernel.check("ex")):
            assert ("Original answer\nTurn 1." in shown.text, "widget-view" in str(shown.outputs)) == (True, False)
