"""`perplexity(method="llama.cpp")`, against llama.cpp's own program on the same file."""

import re
import subprocess

import pytest

import nbkit
from nbkit import NbkitError
from tests.support.kernel import ROOT
from tests.support.real_servers import program
from tests.support.reference import SMOL
from tests.support.scripted import with_logits

LICENCE = ROOT / "LICENSE"


def llama_perplexity(gguf, text, window):
    """Its figure, and the number of windows."""
    command = [program("llama-server").with_name("llama-perplexity"), "-m", gguf, "-f", text, "-t", 1, "--no-warmup"]
    command += ["-c", window, "-b", window, "-fa", "off", "-ctk", "f32", "-ctv", "f32"]  # as nbkit runs an F32 file
    for _ in range(5):  # it may exit before the thread that prints has finished
        run = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True, errors="replace")
        if found := re.search(r"PPL = ([\d.]+)", run.stderr):
            return float(found[1]), len(re.findall(r"\[\d+\]", run.stdout))
    raise AssertionError(run.stderr)


@pytest.mark.parametrize(("model", "window"), [("with BOS", 64), ("with BOS", 33), ("without BOS", 64)])
def test_the_same_figure(tiny_gguf, model, window):
    gguf = tiny_gguf if model == "with BOS" else nbkit.convert(SMOL, "llama_cpp", "f32")
    expected, windows = llama_perplexity(gguf, LICENCE, window)
    with nbkit.load(gguf, n_ctx=64) as llm:
        result = nbkit.perplexity(llm, LICENCE, window=window, method="llama.cpp")
    assert result.perplexity == pytest.approx(expected, rel=1e-4)
    assert result.scored_tokens == windows * (window - window // 2 - 1)
    assert result.text == LICENCE.read_text().removesuffix("\n")
    assert len(result.notes) == 1


def test_a_special_token_in_the_text_is_pointed_out(tiny_gguf):
    with nbkit.load(tiny_gguf) as llm:
        result = nbkit.perplexity(llm, "one two </s> the sun set " * 3, window=8, method="llama.cpp")
    assert "The text has </s>, which is one special token here" in result._repr_mimebundle_()["text/plain"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "llama"}, "'sliding' or 'llama.cpp'"),
        ({"stride": 4}, "Leave out stride"),
        ({"window": 2}, "window"),
        ({"window": 16}, "has 10 tokens, and llama.cpp scores only whole windows of 16"),
    ],
)
def test_errors(options, message):
    with pytest.raises(NbkitError, match=message):
        nbkit.perplexity(with_logits([0] * 256).llm(), "x" * 10, **{"method": "llama.cpp", **options})
