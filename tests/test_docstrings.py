"""Every public name has a docstring that explains its arguments, with an example that runs."""

import doctest
import inspect
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import soundfile

import nbkit
import nbkit.plugin
from tests.support import photos, voice

# Each is loaded when an example first names it. docs/reference/index.md lists them for readers.
MODELS = {
    "llm": lambda: nbkit.load("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "vlm": lambda: nbkit.load(task="vlm"),
    "embedder": lambda: nbkit.load(task="embed"),
    "classifier": lambda: nbkit.load(task="classify"),
    "transcriber": lambda: nbkit.load("openai/whisper-tiny"),
}


def public():
    """Each public class, function, method and property, by the name that a user types."""
    found = {}
    for module in (nbkit, nbkit.metrics, nbkit.simit, nbkit.plugin):
        for name in module.__all__:
            if inspect.isclass(value := getattr(module, name)) or inspect.isroutine(value):
                found.setdefault(value, f"{module.__name__}.{name}")
    for kind in [each for each in found if inspect.isclass(each)]:
        for base in [base for base in kind.__mro__ if base.__module__.startswith("nbkit.")]:
            for name, member in vars(base).items():
                member = getattr(member, "fget", None) or getattr(member, "func", None) or member
                member = getattr(member, "__func__", member)
                if not name.startswith("_") and inspect.isfunction(member):
                    found.setdefault(member, f"{found[kind]}.{name}")
    return {name: value for value, name in found.items()}


PUBLIC = public()


def examples(name):
    return doctest.DocTestParser().get_doctest(inspect.cleandoc(PUBLIC[name].__doc__ or ""), {}, name, None, None)


@pytest.mark.parametrize("name", PUBLIC)
def test_it_is_explained(name):
    value, text = PUBLIC[name], PUBLIC[name].__doc__ or ""
    assert examples(name).examples, "It has no example."
    if inspect.isclass(value):
        arguments = getattr(value, "__dataclass_fields__", ())
    else:
        arguments = [each.name for each in inspect.signature(value).parameters.values() if each.name != "unknown"]
    wanted = [each for each in arguments if each not in ("self", "cls") and not each.startswith("_")]
    assert not [each for each in wanted if not re.search(rf"^\s+\**{each}( \(.*\))?: \S", text, re.MULTILINE)]


@pytest.fixture(scope="module")
def models():
    loaded = {}
    yield loaded
    for model in loaded.values():
        model.close()


@pytest.mark.parametrize("name", PUBLIC)
def test_its_example_runs(name, models, tmp_path, monkeypatch):
    test = examples(name)
    source = "".join(example.source for example in test.examples)
    monkeypatch.chdir(tmp_path)
    shutil.copy(photos.CAT, "cat.png")
    shutil.copy(photos.SCAN, "page.png")
    if "hello.wav" in source:
        soundfile.write("hello.wav", voice.spoken("Hello, and welcome to the lighthouse."), voice.RATE)
    test.globs.update(nbkit=nbkit, np=np, pd=pd)
    for variable in [variable for variable in MODELS if re.search(rf"\b{variable}\b", source)]:
        if variable not in models or models[variable].closed:
            models[variable] = MODELS[variable]()
        test.globs[variable] = models[variable]
    report = []
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    failed, attempted = runner.run(test, out=report.append)
    assert not failed, "".join(report)
    assert attempted
