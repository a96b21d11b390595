"""`%infer` in a real kernel."""

import shutil

import pytest
from PIL import Image

from nbkit.views.markup import PLOTLY
from tests.support.kernel import Kernel
from tests.support.photos import CAT, written


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("infer")
    shutil.copy(CAT, folder / "my cat.png")
    written({"Hello kernel": (40, 30)})[0].save(folder / "note.png")
    (folder / "broken.png").write_bytes(CAT.read_bytes()[:9000])
    return folder


@pytest.fixture(scope="module")
def kernel(folder):
    with Kernel(cwd=folder) as running:
        running.check("%load_ext nbkit\nimport nbkit, time\ncat = nbkit.open_image('my cat.png')")
        yield running


def test_with_no_model_it_classifies_and_says_so(kernel):
    cell = kernel.check('%infer "my cat.png" --top-k 3 -o found --profile')
    view, profile = cell.outputs
    assert view.keys() == {"text/html", "text/plain"}
    share = kernel.value("found[0].confidence")
    assert share == pytest.approx(0.498, abs=0.03)  # torchvision, where there is one, resizes a little differently
    for shown in view.values():
        assert all(part in shown for part in ("uses microsoft/resnet-50", "Egyptian cat", f"{share:.1%}", "3 labels"))
    assert PLOTLY in profile
    assert "run: " in profile["text/plain"]
    assert not cell.of_type("comm_open", "stream")
    assert kernel.value("found is _results")
    kernel.check("%infer cat")
    assert kernel.value("(_results[0] == found[0], _results.profile.load_time_s)") == (True, None)


@pytest.mark.extras
def test_a_task_picks_its_model_for_one_line(kernel, folder):
    cell = kernel.check("%infer note.png --task ocr --save read.png")
    assert "Hello kernel" in cell.text
    assert not cell.of_type("stream")
    assert Image.open(folder / "read.png").getcolors(10**6) != Image.open(folder / "note.png").getcolors(10**6)
    kernel.check("%infer note.png")
    assert kernel.value("_results.task") == "classify"


def test_a_chosen_model_is_used_and_can_be_unloaded(kernel):
    kernel.check("%model microsoft/resnet-50 --task embed-image --as trunk")
    assert "2,048 dimensions" in kernel.check("%infer cat").text
    assert "loaded for the task embed-image" in kernel.run("%infer trunk cat --task ocr").printed("stderr")
    assert "this magic needs the kind LLM" in kernel.run("%%generate trunk\nhi").printed("stderr")
    kernel.check("%unload trunk")
    assert "unloaded" in kernel.run("%infer trunk cat").printed("stderr")


def test_a_function_is_a_model_and_may_be_edited(kernel):
    for word in ("first", "second"):
        cell = kernel.check(f"def mine(image):\n    print(image.size)\n    return '{word}'\n%infer mine cat")
        assert (word in cell.html, cell.printed()) == (True, "(451, 300)\n")


def test_a_failed_save_keeps_the_result(kernel):
    cell = kernel.run("kept = lambda image: 'still here'\n%infer kept cat --save note.png/a.png")
    assert "Cannot write" in cell.printed("stderr")
    assert "still here" in cell.html
    assert kernel.value("_results[0].label") == "still here"


def test_an_interrupt_ends_the_cell(kernel):
    code = "def slow(image):\n    print('working', flush=True)\n    time.sleep(600)\n%infer slow cat"
    cell, _ = kernel.interrupt_when(code, lambda cell: cell.printed())
    assert (cell.reply["ename"], cell.text) == ("KeyboardInterrupt", "")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "needs an image"),
        ("catt", "Did you mean cat?"),
        ("broken.png", "damaged or cut short"),
        ("time", "An image must be"),
        ("ocr cat", "Write --task ocr"),
        ("cat --task generate", "--task must be one of classify"),
        ("cat --task custom", "needs your function"),
        ("cat --task segment --threshold 90", "from 0 to 1"),
        ("cat --task segment --save a.txt", "does not end in .png"),
        ("broken.png --task segment", "damaged or cut short"),
        ("cat --task detect", "%pip install timm"),
    ],
)
def test_a_mistake_is_one_line(kernel, line, message):
    said = kernel.run(f"%infer {line}").printed("stderr")
    assert message in said
    assert said.count("\n") == 1


def test_tab_completes_options(kernel):
    assert kernel.complete("%infer cat --thr") == ["--threshold"]
    assert kernel.complete("%infer cat --task e") == ["embed-image"]
