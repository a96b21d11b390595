"""Images in cells and in the playground, with a real kernel and browser, on a tiny random model."""

import re

import pytest
from playwright.sync_api import expect

from tests.support import seeing
from tests.support.kernel import Kernel
from tests.support.seeing import SMOLVLM, circle


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    seeing.saved_model("idefics3", folder := tmp_path_factory.mktemp("seeing"))
    circle("blue").save(folder / "a blue one.png")
    return folder


@pytest.fixture(scope="module")
def kernel(folder):
    with Kernel() as running:
        running.check(
            "%load_ext nbkit\nfrom tests.support.seeing import circle\nred, blue = circle('red'), circle('blue')"
        )
        yield running


def test_with_no_model_chosen_an_image_selects_smolvlm(kernel):
    cell = kernel.check(f"%%generate --image red -t 0 -n 6\n{seeing.COLOUR}")
    assert f"images go to {SMOLVLM}" in cell.text
    assert ("red" in kernel.value("_gen.text").lower(), "low detail" in cell.text) == (True, True)
    assert all("<img" in frame["content"]["data"]["text/html"] for frame in cell.frames[-2:])
    assert not cell.of_type("comm_open", "stream")
    kernel.check("import pandas as pd\npictures = pd.DataFrame({'photo': [red]})")
    kernel.check(f"%%generate --over pictures -t 0 -n 6\n{{{{photo}}}}{seeing.COLOUR}")
    assert "red" in kernel.value("_gen.output[0]").lower()
    kernel.check("%unload")


def test_flags_come_first_and_variables_stay_in_place(kernel, folder):
    kernel.check(f"%model {folder} --as small")
    cell = kernel.check(f'%%generate small -n 2 --image "{folder / "a blue one.png"}"\nOne {{{{red}}}} two')
    assert re.search("<image>One <image> two", kernel.value("_gen.prompt"))
    assert kernel.value("[image.getpixel((256, 192)) for image in _gen.images]") == [(0, 0, 255), (255, 0, 0)]
    assert cell.html.count("<img") == 2
    kernel.check("%%score small --image red --prompt What?\nA circle")
    assert kernel.value("_scores.profile.prompt_tokens") > 64


def test_a_chat_remembers_its_image_and_an_answer_can_be_mapped(kernel, folder):
    kernel.check(f"%model {folder}")
    kernel.check("%%generate --chat talk --image red -n 2\nWhat?")
    cell = kernel.check("%%generate --chat talk -n 2 --occlusion --image blue\nAnd?")
    assert kernel.value("_occlusion.image == blue")
    assert kernel.value("(len(talk), len(_gen.images), _occlusion.drops.shape)") == (4, 2, (4, 4))
    assert len(cell.outputs) == 2
    assert any("of 16" in frame["content"]["data"]["text/plain"] for frame in cell.frames)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--image rde", "Did you mean red"),
        ("--image nowhere.png", "nowhere.png"),
        ("--occlusion", "Add --image"),
        ("--imagine", "needs a picture"),
        ("--checkpoint rows", "Add --over"),
    ],
)
def test_mistakes_get_one_line(kernel, folder, line, cause):
    kernel.check(f"%model {folder}")
    cell = kernel.run(f"%%generate {line}\nWhat?")
    assert (cell.ok, cause in cell.printed("stderr"), cell.of_type("error")) == (False, True, [])


def test_the_playground_takes_an_upload(lab, folder):
    (broken := folder / "<b id=x>.png").write_bytes(b"not a picture")
    setup = f"import nbkit\nvlm = nbkit.load({str(folder)!r}, n_ctx=96)\nplay = nbkit.playground(vlm)\nplay"
    with lab.notebook("see.ipynb", [setup, "print(play.generations[0].images[0].size)"], height=1300) as notebook:
        notebook.run(0)
        playground = notebook.output(0)
        with notebook.page.expect_file_chooser() as chooser:
            playground.get_by_role("button", name="Add image").click()
        chooser.value.set_files([folder / "a blue one.png", broken])
        expect(playground.get_by_alt_text("a blue one.png")).to_be_visible()
        expect(playground).to_contain_text("<b id=x>.png: ")
        playground.get_by_placeholder("Your message").fill("What?")
        playground.get_by_role("button", name="Send").click()
        expect(playground).to_contain_text("prefill")
        playground.get_by_role("button", name="Copy as a cell").click()
        expect(playground.locator(".nbkit-copied")).to_contain_text("'a blue one.png'")
        notebook.run(1)
        expect(notebook.output(1)).to_contain_text("(512, 384)")
