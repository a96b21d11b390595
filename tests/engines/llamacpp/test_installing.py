"""What a user is told whose llama-cpp-python is missing or old."""

import importlib.util
import re
import shutil

import pytest

import nbkit
from tests.support.kernel import ROOT


def test_a_missing_package_is_offered_prebuilt(tiny_folder, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(nbkit.NbkitError, match=r"pip install llama-cpp-python\n.*prebuilt.*https://"):
        nbkit.load(tiny_folder, backend="llama_cpp")


def test_an_old_package_is_named_in_place_of_the_file(tiny_folder, tmp_path, monkeypatch):
    path = shutil.copy(nbkit.convert(tiny_folder, "llama_cpp", "f32"), tmp_path)
    (tmp_path / "llama_cpp.py").write_text("")  # like an old one, it lacks what nbkit calls
    (record := tmp_path / "llama_cpp_python-0.3.9.dist-info").mkdir()
    (record / "METADATA").write_text("Name: llama_cpp_python\nVersion: 0.3.9\n")
    monkeypatch.syspath_prepend(tmp_path)
    needed = re.search(r"llama-cpp-python>=([\d.]+)", (ROOT / "pyproject.toml").read_text())[1]
    with pytest.raises(nbkit.NbkitError, match=rf"0\.3\.9 is too old: nbkit needs {needed}\. .*--upgrade"):
        nbkit.load(path)
