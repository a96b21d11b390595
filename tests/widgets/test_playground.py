"""The playground, in JupyterLab."""

import re

import numpy as np
from PIL import Image
from playwright.sync_api import expect

import nbkit
from nbkit.widgets.cell_source import cell_source
from tests.support import seeing
from tests.support.hostile import HOSTILE
from tests.support.http_stand_ins import Scripted, chunk
from tests.support.lab import BUSY
from tests.support.puppet import PUPPET, say, send
from tests.support.reference import SMOL

PLAY = "play = nbkit.playground(llm)\nplay"
# The answers are two objects, and all that they were given and gave is equal.
SAME = """a, b = play.generations[-1], _
facts = lambda g: (g.prompt_ids, [image.tobytes() for image in g.images], [token.id for token in g.tokens], g.text)
print("same" if a is not b and facts(a) == facts(b) else (a.prompt, b.prompt, a.text, b.text), len(a.tokens))"""


def press(playground, name):
    playground.get_by_role("button", name=name, exact=True).click()


def copied_and_run(notebook, playground, same):
    """Copy, paste and run the cell. Gives what the cell at the index `same` then prints."""
    press(playground, "Copy as a cell")
    expect(playground.get_by_role("button", name="Copied")).to_be_visible()
    notebook.paste_and_run()
    return notebook.printed(same)


def test_enter_sends_and_no_key_reaches_the_notebook(lab):
    cells = [PUPPET, PLAY, "print([message['content'] for message in play.chat])"]
    with lab.notebook("enter.ipynb", cells, height=1400) as notebook:
        notebook.run(0, 1)
        playground = notebook.output(1).locator(".nbkit-playground")
        box, history = playground.get_by_label("Your message"), playground.locator(".nbkit-history")
        expect(playground.get_by_role("button", name="Add image")).to_be_hidden()
        playground.get_by_label("temperature").press("Home")
        send(playground, " ")
        say(playground, "a b dd\nii 00 m")
        expect(box).to_have_value("")
        expect(box).to_be_focused()
        playground.get_by_role("button", name="Send").press_sequentially("abddxm")
        expect(history).to_contain_text("finished (eos)")
        expect(history).not_to_contain_text("seed")

        playground.get_by_label("temperature").press("ArrowRight")
        playground.get_by_label("seed").press_sequentially("7")
        playground.get_by_label("system").press_sequentially("<i id=x>")
        say(playground, hostile := " ".join(HOSTILE[:8]))
        expect(history).to_contain_text(re.compile("System prompt: <i id=x>.*</script>.*seed 7", re.S))
        assert notebook.page.locator("#x, .nbkit img, .nbkit mjx-container").count() == 0
        assert notebook.printed(2) == str(["a b dd\nii 00 m", "Turn 1.", hostile, "Turn 2."])
        press(playground, "Clear")
        expect(history).to_be_empty()
        saved = notebook.save()
    assert [(cell.source, cell.execution_count) for cell in saved.cells] == list(zip(cells, (1, 2, 3), strict=True))
    assert "Turn" not in str(saved.cells[1].outputs)


def test_no_answer_leaves_no_turn_and_each_state_is_shown_as_it_is(lab):
    cells = [PUPPET, PLAY, BUSY, "print([message['content'] for message in play.chat])", "llm.close()\nnew = puppet()"]
    with lab.notebook("states.ipynb", cells, height=1500) as notebook:
        notebook.run(0, 1)
        playground = notebook.output(1).locator(".nbkit-playground")
        box, status = playground.get_by_label("Your message"), playground.get_by_role("status")
        causes = {"(silent)": "no answer", "(fail)": "on fire", "(blank)": "no answer", "x" * 300: "context"}
        for text, cause in {**causes, "(think)": "no answer"}.items():
            send(playground, text)
            expect(status).to_contain_text(cause)
            expect(playground.get_by_role("button", name="Send")).to_be_enabled()
            expect(box).to_have_value(text)
        expect(playground).to_contain_text("while the model was thinking")
        send(playground, "(wait)")
        press(playground, "Stop")
        expect(status).to_contain_text("stopped before any answer")
        expect(box).to_have_value("(wait)")
        (lab.folder / "go on").touch()

        playground.get_by_label("seed").fill("one")
        send(playground, "Hi")
        expect(status).to_contain_text("seed must be")
        playground.get_by_label("seed").fill("1")
        with notebook.kernel_busy(2):
            box.press("Enter")
            box.press("Enter")
            expect(status).to_contain_text("The kernel is busy")
            expect(box).to_have_value("Hi")
        expect(playground.locator(".nbkit-history")).to_contain_text("Turn 1.")
        expect(status).to_contain_text("Enter sends")
        expect(playground).not_to_contain_text("thinking")
        say(playground, "(fail late)")
        expect(playground.locator(".nbkit-history")).to_contain_text(re.compile(r"on fire.*failed \(error\)", re.S))
        assert notebook.printed(3) == str(["Hi", "Turn 1.", "(fail late)", "ok"])

        notebook.run(4)
        send(playground, "Still there?")
        expect(status).to_contain_text("That model has been closed")
        playground.get_by_label("model").select_option(index=0)
        say(playground, "Still there?")
        expect(status).to_contain_text("Enter sends")


def test_a_copied_cell_gives_the_same_answer(lab):
    config = "".join(
        f"\n%config NbkitMagics.{setting}" for setting in ("system = 'Other'", "frequency_penalty = 2.0", "seed = 1")
    )
    cells = [f"%load_ext nbkit\n{PUPPET}\nname = 'x'{config}", PLAY, SAME]
    with lab.notebook("copy.ipynb", cells, height=3000) as notebook:
        notebook.run(0, 1)
        playground = notebook.output(1).locator(".nbkit-playground")
        playground.get_by_label("max tokens").fill("12")
        say(playground, '\n>>> {{name}} {name} $name \\n "(endless)" \n')  # a drawn seed
        assert copied_and_run(notebook, playground, 2) == "same 12"
        expect(playground.locator(".nbkit-copied")).to_contain_text(r'(endless)" \n')

        playground.get_by_label("system").fill('It\'s "{{name}}"\n')
        playground.get_by_label("top-k").fill("3")
        say(playground, "%%time (endless)")
        playground.get_by_label("top-k").fill("20")  # too late for that answer
        assert copied_and_run(notebook, playground, 2) == "same 12"

        send(playground, "(split)")
        expect(playground.locator(".nbkit-live")).to_contain_text("é")
        press(playground, "Stop")
        expect(playground.locator(".nbkit-history")).to_contain_text("interrupted (user)")
        (lab.folder / "go on").touch()
        assert copied_and_run(notebook, playground, 2) == "same 3"


def test_a_real_answer_that_was_stopped_is_repeated_by_a_model_without_a_variable(lab):
    load = f"%load_ext nbkit\nimport nbkit\n%model {SMOL} --backend llama_cpp --chat-template count.jinja"
    # The model goes on counting, so it cannot end before it is stopped.
    (lab.folder / "count.jinja").write_text(
        "{{ messages[-1].content }}{% for n in range(1, 41) %} {{ n }},{% endfor %}"
    )
    with lab.notebook("real.ipynb", [load, "play = nbkit.playground()\nplay", SAME], height=1800) as notebook:
        notebook.run(0, 1)
        playground = notebook.output(1).locator(".nbkit-playground")
        playground.get_by_label("seed").fill("1")
        send(playground, "The numbers up to 5000:")
        expect(playground).to_contain_text("tokens/s · generating")
        press(playground, "Stop")
        expect(playground).to_contain_text("interrupted (user)")
        expect(playground).to_contain_text("prefill")
        assert copied_and_run(notebook, playground, 2).startswith("same")


def test_a_copied_cell_finds_the_images_that_were_uploaded(lab, tmp_path):
    seeing.saved_model("idefics3", tmp_path)
    # One is past the size of a message, one has the name of another file, and one is beside the notebook already.
    noise = np.random.default_rng(0).integers(0, 256, (2000, 2000, 3), dtype=np.uint8)
    Image.fromarray(noise).save(large := tmp_path / "it's {{large}}.bmp")
    seeing.circle("blue").save(taken := tmp_path / "taken.png")
    seeing.circle("red").save(lab.folder / "taken.png")
    seeing.circle("green").save(here := lab.folder / "here.jpg")
    before = (lab.folder / "taken.png").read_bytes()
    cells = [f"import nbkit\nllm = nbkit.load({str(tmp_path)!r})", PLAY, SAME]
    with lab.notebook("images.ipynb", cells, height=2000) as notebook:
        notebook.run(0, 1)
        playground = notebook.output(1).locator(".nbkit-playground")
        for name, value in {"max tokens": "4", "seed": "1"}.items():
            playground.get_by_label(name).fill(value)
        for files in ([large, taken], [here]):
            with notebook.page.expect_file_chooser() as chooser:
                press(playground, "Add image")
            chooser.value.set_files(files)
            say(playground, "What?")
        assert copied_and_run(notebook, playground, 2) == "same 4"
    made = sorted(path.name for path in lab.folder.iterdir() if path.suffix in (".png", ".jpg"))
    assert made == ["here.jpg", "it_s __large__.png", "taken-2.png", "taken.png"]
    assert (lab.folder / "taken.png").read_bytes() == before


def test_a_cell_says_when_its_server_cannot_stop_at_the_same_place():
    with Scripted([chunk("Several tokens"), Scripted.STALL]).serving() as url, nbkit.load(url) as served:
        for _ in served.stream("Hi", temperature=0):
            break
        source = cell_source(served, "Hi", {"temperature": 0}, served.last)
    assert source.startswith("# This backend did not count the tokens")
    assert source.endswith(f"nbkit.load({url!r}).generate(\n    'Hi',\n    temperature=0,\n)")
