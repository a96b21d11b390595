"""Perplexity, against transformers' own loss on the project's licence."""

import math
import pickle
import tracemalloc

import numpy as np
import pytest
import transformers

import nbkit
from benchmarks.perplexity import own_perplexity
from nbkit import NbkitError, Perplexity
from nbkit.core import progress
from nbkit.decoding import corpus
from nbkit.models.base import client_of
from tests.support import reference as expected
from tests.support.hostile import HOSTILE
from tests.support.http_stand_ins import Scripted
from tests.support.kernel import ROOT
from tests.support.scripted import ByteVocabulary, ScriptedEngine, hashing, with_logits
from tests.views.test_views import Page

LICENCE = (ROOT / "LICENSE").read_text()
TEXT = "one sunset, two bees 🦊 狐\n\nsee the  thread " * 4


@pytest.fixture(scope="module")
def tiny(tiny_folder):
    with nbkit.load(tiny_folder, backend="transformers", n_ctx=48) as llm:
        yield llm


@pytest.fixture(scope="module")
def tiny_reference(tiny_folder):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)


def uniform(**options):
    """Every byte has probability 1/256."""
    return with_logits([0] * 256, **options).llm()


def fond_of_a(**options):
    row = np.zeros(256)
    row[ord("a")] = 10
    return with_logits(row, **options).llm()


def test_a_real_model_gives_transformers_own_loss(reference, tokenizer):
    ids = tokenizer.encode(LICENCE)
    with nbkit.load(reference, tokenizer=tokenizer) as llm:
        result = nbkit.perplexity(llm, LICENCE, window=128, stride=96)
    assert result.perplexity == pytest.approx(own_perplexity(reference, ids, 128, 96), rel=1e-4)
    assert (result.text, result.total_tokens, result.scored_tokens) == (LICENCE, len(ids), len(ids) - 1)


@pytest.mark.parametrize(("window", "stride"), [(None, None), (48, 47), (40, 13), (16, 1), (2, 2), (2, 1), (31, None)])
def test_windows_and_strides(tiny, tiny_reference, tiny_tokenizer, window, stride):
    result = nbkit.perplexity(tiny, TEXT, window=window, stride=stride)
    window, stride = window or 48, stride or window or 48
    wanted = own_perplexity(tiny_reference, tiny_tokenizer.encode(TEXT), window, stride)
    assert (result.window, result.stride, result.perplexity) == (window, stride, pytest.approx(wanted, rel=1e-4))


def test_each_token_has_the_context_of_its_window(tiny, tiny_reference, tiny_tokenizer):
    ids, frame = tiny_tokenizer.encode(TEXT), nbkit.perplexity(tiny, TEXT, window=20).to_frame()
    wanted = [
        p for at in range(0, len(ids), 20) for p in [math.nan, *expected.logprobs(tiny_reference, ids[at : at + 20])]
    ]
    assert list(frame.id) == ids
    assert list(frame.logprob) == pytest.approx(wanted, abs=1e-4, nan_ok=True)
    assert "".join(frame.text) == TEXT
    assert all(TEXT.startswith(text, offset) for text, offset in zip(frame.text, frame.offset, strict=True))


def test_one_window_is_what_score_gives(tiny):
    assert nbkit.perplexity(tiny, "one two 狐").perplexity == pytest.approx(tiny.score("one two 狐").perplexity)


@pytest.mark.parametrize("backend", ["llama_cpp", "mlx", "onnx"])
def test_other_engines_agree(backend, tiny_folder, tiny_reference):
    with nbkit.load(tiny_folder, backend=backend, quant="f32", n_ctx=96) as llm:
        result = nbkit.perplexity(llm, TEXT, stride=30)
    wanted = own_perplexity(tiny_reference, list(result.to_frame().id), 96, 30)
    assert (result.text, result.perplexity) == (TEXT, pytest.approx(wanted, rel=2e-3))


def test_a_server_that_scores_agrees(llama_server, reference, tokenizer):
    with nbkit.load(llama_server) as llm:
        result = nbkit.perplexity(llm, LICENCE[:120], window=16, stride=12)
    wanted = own_perplexity(reference, tokenizer.encode(LICENCE[:120]), 16, 12)
    assert result.perplexity == pytest.approx(wanted, rel=0.01)


def test_a_server_that_cannot_score_says_so():
    with Scripted().serving() as url, nbkit.load(url) as llm, pytest.raises(NbkitError, match="cannot score token ids"):
        nbkit.perplexity(llm, TEXT)


@pytest.mark.parametrize("block", [1, 7, 100])
def test_blocks_give_the_tokens_of_the_whole(block, tiny, tiny_tokenizer, reference, tokenizer, monkeypatch):
    monkeypatch.setattr(corpus, "_BLOCK_CHARS", block)
    text = f"{LICENCE}{TEXT}  狐狸，跳过。懒狗\n x = 1 \t\n\n" + "word" * 80 + " it's done "
    with nbkit.load(reference, tokenizer=tokenizer) as smol:
        for llm, own in [(tiny, tiny_tokenizer), (smol, tokenizer)]:
            read = corpus.tokenized(text, client_of(llm).runner().encoder)
            assert (list(read.ids), read.text, sum(read.sizes)) == (own.encode(text), text, len(text.encode()))


def test_bits_per_byte_count_the_bytes_that_were_scored():
    result = nbkit.perplexity(uniform(), "é狐🦊" * 3, window=10)
    assert (result.total_tokens, result.scored_tokens) == (27, 24)
    assert (result.perplexity, result.bits_per_byte) == pytest.approx((256, 8))


def test_bits_per_byte_with_longer_tokens(tiny, tiny_reference, tiny_tokenizer):
    text = "the sunset 狐"
    bits = -sum(expected.logprobs(tiny_reference, tiny_tokenizer.encode(text))) / math.log(2)
    assert nbkit.perplexity(tiny, text).bits_per_byte == pytest.approx(bits / len(text.encode()), rel=1e-4)


def test_the_profile_counts_every_window():
    profile = nbkit.perplexity(uniform(), "x" * 30, window=20, stride=10).profile
    assert (profile.prompt_tokens, profile.generated_tokens, profile.stop_reason) == (40, 0, "completed")
    assert 0 < profile.prompt_time_s <= profile.total_time_s


def test_the_most_surprising_passages_are_found():
    text = "a" * 100 + "xaya" + "a" * 100 + "WXYZ" + "a" * 100
    passages = nbkit.perplexity(fond_of_a(), text).passages(3, tokens=4)
    assert (passages.text[0], passages.offset[0]) == ("WXYZ", 204)
    assert passages.text[1].strip("a") == "xay"
    assert list(passages.perplexity) == sorted(passages.perplexity, reverse=True)
    assert passages.perplexity[0] == pytest.approx(math.exp(10) + 255, rel=1e-4)


def test_a_window_s_first_tokens_are_not_called_surprising():
    text = "a" * 50 + "xy" + "a" * 149 + "WXYZ" + "a" * 100
    assert "xy" in nbkit.perplexity(fond_of_a(), text, window=200).passages(tokens=4).text[0]
    assert nbkit.perplexity(fond_of_a(), text, window=200, stride=100).passages(tokens=4).text[0] == "WXYZ"


def test_an_impossible_token_makes_it_infinite():
    result = nbkit.perplexity(hashing().llm(), "abc" * 60 + "!" + "abc")
    assert result.perplexity == result.passages().perplexity[0] == math.inf
    assert "nan" not in Page(result._repr_mimebundle_()["text/html"]).text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_as_its_text(encoding, tiny, tmp_path):
    (path := tmp_path / "a corpus.txt").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert nbkit.perplexity(tiny, path).perplexity == nbkit.perplexity(tiny, TEXT).perplexity


def test_a_file_s_name_as_a_string_gets_a_hint():
    assert "pass a Path" in nbkit.perplexity(uniform(), str(ROOT / "LICENSE")).notes[0]


def test_memory_grows_by_tens_of_bytes_a_token():
    def peak(tokens):
        with uniform() as llm:
            client_of(llm).runner()._owner.owned.engine.calls = type("Forgetful", (), {"append": lambda *_: None})()
            tracemalloc.start()
            nbkit.perplexity(llm, "word " * (tokens // 5), window=100)
            used = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            return used

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(corpus, "_BLOCK_CHARS", 500)
        assert (peak(8000) - peak(2000)) / 6000 < 60


def test_an_interrupt_keeps_what_was_scored():
    seen = []

    def interrupt(state):
        seen.append(state)
        if state.done > 128:
            raise KeyboardInterrupt

    llm = uniform(delay=0.05)
    with progress.listening(interrupt), pytest.raises(KeyboardInterrupt):
        nbkit.perplexity(llm, "x" * 10_000, window=128)
    kept = Perplexity.last
    assert (seen[-1].total, kept.profile.stop_reason, kept.perplexity) == (10_000, "user", pytest.approx(256))
    assert "256.00 so far" in seen[-1].label
    assert 127 <= kept.scored_tokens < 9000
    assert "Interrupted" in kept._repr_mimebundle_()["text/plain"]
    assert nbkit.perplexity(llm, "xyz").scored_tokens == 2


def test_a_failure_keeps_what_was_scored():
    def logits(history, _):
        if history[-1] == ord("!"):
            raise MemoryError("full")
        return np.zeros(257)

    with pytest.raises(NbkitError, match="full"):
        nbkit.perplexity(ScriptedEngine(ByteVocabulary(), logits).llm(), "x" * 25 + "!x", window=10)
    assert (Perplexity.last.scored_tokens, Perplexity.last.profile.stop_reason) == (18, "error")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "fewer than two tokens"),
        ("x", {}, "fewer than two tokens"),
        (["a", "b"], {}, "one string"),
        ("x" * 50_000_000, {}, "limit is 4,000,000"),
        (ROOT / "missing.txt", {}, "Cannot read"),
        ("text", {"window": 65}, "window is 65, and this model scores 64"),
        ("text", {"window": 1}, "window must be"),
        ("text", {"window": 8, "stride": 9}, "stride must be a whole number from 1 to 8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_is_named(text, options, message):
    with pytest.raises(NbkitError, match=message):
        nbkit.perplexity(uniform(n_ctx=64), text, **options)


def test_the_result_pickles_and_its_text_stays_text():
    for text in HOSTILE:
        result = pickle.loads(pickle.dumps(nbkit.perplexity(fond_of_a(name=text + ".gguf"), "a" * 130 + text)))
        bundle = result._repr_mimebundle_()
        page = Page(bundle["text/html"])
        assert page.tags <= {"div", "pre", "span", "i", "b", "style", "table", "tr", "td"}
        assert page.attributes <= {"class", "style", "title"}
        assert f"{result.perplexity:,.2f}" in page.text
        assert not set("\x1b\u202e") & set(page.text + bundle["text/plain"])
        assert text in page.text or not text.isprintable()
