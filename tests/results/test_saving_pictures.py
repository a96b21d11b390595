"""An annotated image never replaces its original."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import nbkit
from tests.support.kernel import ROOT, Kernel
from tests.support.photos import CAT


def boxed(image):
    return {"label": "cat", "bbox": (10, 10, 90, 90)}


@pytest.fixture
def original(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    Image.open(CAT).save("cat.jpg")
    Path("soft.png").symlink_to("cat.jpg")
    Path("hard.jpg").hardlink_to("cat.jpg")
    return Path("cat.jpg").read_bytes()


def shrunk():
    (image := Image.open("cat.jpg")).thumbnail((200, 200))
    return image


SOURCES = {
    "a name": lambda _: "cat.jpg",
    "a link": lambda _: Path("soft.png"),
    "an open file": lambda file: file,
    "a PIL image": lambda _: shrunk(),
    "bytes": lambda file: file.read(),
    "an array": lambda _: np.asarray(Image.open("cat.jpg")),
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_the_original_is_refused_under_any_name(original, source, tmp_path):
    with Path("cat.jpg").open("rb") as file:
        results = nbkit.load(boxed).infer(source(file))
    for name in ("cat.jpg", "./new/../cat.jpg", tmp_path / "cat.jpg", "~/cat.jpg", "soft.png", "hard.jpg"):
        with pytest.raises(nbkit.NbkitError, match="is the original image"):
            results[:1].save(name)
    assert Path("cat.jpg").read_bytes() == original


def test_it_is_known_from_another_folder_and_after_a_move(original, tmp_path):
    results = nbkit.load(boxed).infer("cat.jpg")
    os.chdir(tmp_path.parent)
    with pytest.raises(nbkit.NbkitError, match="is the original image"):
        results.save(tmp_path / "cat.jpg")
    with pytest.raises(nbkit.NbkitError, match="is the original image"):
        results.save((tmp_path / "cat.jpg").rename(tmp_path / "moved.jpg"))


def test_any_other_file_is_replaced(original):
    nbkit.load(boxed).infer("cat.jpg").save(shutil.copy("cat.jpg", "copy.jpg"))
    assert Path("copy.jpg").read_bytes() != original
    unmarked = nbkit.load(lambda _: None).infer(original)
    for _ in range(2):
        unmarked.save("out.png")


def test_the_magic_refuses_before_it_runs_a_model(original, tmp_path):
    with Kernel(cwd=tmp_path, env={"PYTHONPATH": str(ROOT)}) as kernel:
        kernel.check("%load_ext nbkit\nname = 'soft.png'\nmine = lambda image: print('ran')")
        for line in ("cat.jpg --save cat.jpg", "name --save ./hard.jpg"):
            cell = kernel.run(f"%infer mine {line}")
            assert ("is the original image" in cell.printed("stderr"), cell.printed()) == (True, "")
        assert "is the original image" in kernel.run("%infer mine name\n_results.save('cat.jpg')").reply["evalue"]
    assert Path("cat.jpg").read_bytes() == original
