"""`bench`. No test depends on how fast anything is."""

import json
import pickle
import shutil
from dataclasses import replace

import numpy as np
import psutil
import pytest

import nbkit
from nbkit import Benchmark, NbkitError, ProfilingData
from nbkit.core import progress
from nbkit.views.markup import PLOTLY
from tests.support.hostile import HOSTILE
from tests.support.http_stand_ins import Scripted, chunk
from tests.support.reference import SMOL
from tests.support.scripted import hashing, saying
from tests.views.test_views import EXPORTED, Page

QUICK = {"prompt_tokens": 8, "new_tokens": 3, "repeats": 1}
TIMED = ["ttft_s", "prefill_speed", "decoding_speed"]


@pytest.fixture
def tiny(tiny_gguf):
    with nbkit.load(tiny_gguf, n_ctx=128) as llm:
        yield llm


def children():
    return {child.pid for child in psutil.Process().children()}


def test_memory_is_each_model_s_own(tiny):
    ballast = np.ones(400_000_000, dtype=np.uint8)
    large = nbkit.convert(SMOL, "llama_cpp")
    before = children()
    result = nbkit.bench({"before": tiny, "large": large, "after": tiny}, **QUICK)
    memory = result.to_frame().set_index("model").peak_memory_bytes
    assert memory["after"] == pytest.approx(memory["before"], rel=0.1)
    assert 0 < memory["after"] < ballast.nbytes
    assert memory["large"] - memory["after"] > large.stat().st_size / 2
    assert (children(), result.notes, tiny.closed) == (before, [], False)


def test_a_source_runs_on_each_backend(tiny_folder):
    options = {"prompt_tokens": [130, 16, 600], "new_tokens": 4, "repeats": 3}
    result = pickle.loads(pickle.dumps(nbkit.bench(tiny_folder, backends=["transformers", "llama_cpp"], **options)))
    frame = result.to_frame()
    assert list(frame.model) == ["tiny llama on transformers"] * 3 + ["tiny llama on llama_cpp"] * 3
    assert list(frame.prompt_tokens) == [16, 130, 600] * 2
    fits, too_long = frame[frame.prompt_tokens < 600], frame[frame.prompt_tokens == 600]
    assert (fits[[*TIMED, "peak_memory_bytes"]] > 0).all(axis=None)
    assert fits.error.isna().all()
    assert (fits.read_tokens == fits.prompt_tokens).all()
    assert (set(fits.generated_tokens), set(fits.cached_tokens)) == ({4}, {0})
    assert too_long.error.str.contains("context of 512").all()
    assert too_long[[*TIMED, "peak_memory_bytes"]].isna().all(axis=None)
    assert result.versions.keys() == {"python", "nbkit", "transformers", "torch", "llama-cpp-python"}
    assert frame.attrs["hardware"]["memory_bytes"] == psutil.virtual_memory().total


def test_every_run_is_cold_and_the_warm_up_is_not_counted():
    engine = hashing()
    with engine.llm() as llm:
        for _ in range(2):
            (row,) = nbkit.bench(llm, prompt_tokens=200, new_tokens=5, repeats=3).rows
    assert len(row.profiles) == 3
    assert sum(len(feed.tokens) for feeds in engine.calls for feed in feeds) == 2 * (1 + 3) * (200 + 4)


def test_an_early_end_token_does_not_shorten_a_run():
    assert list(nbkit.bench(saying("a").llm(), **QUICK).to_frame().generated_tokens) == [3]


def test_medians_and_quartiles():
    result = nbkit.bench(hashing().llm(), **QUICK)
    assert result.to_frame().ttft_s_q1.isna().all()
    profiles = tuple(
        ProfilingData(ttft_s=s, prompt_tokens=8, prompt_time_s=s, generated_tokens=3, decode_time_s=s)
        for s in (4, 100, 1, 2, 0.5)
    )
    result = replace(result, repeats=5, rows=[replace(result.rows[0], profiles=profiles)])
    row = result.to_frame().iloc[0]
    assert (row.ttft_s, row.ttft_s_q1, row.ttft_s_q3, row.prefill_speed, row.decoding_speed) == (2, 1, 4, 4, 1)
    assert "2.00 s ±75%" in result._repr_mimebundle_()["text/plain"]
    bar = result.plot().data[0]
    assert (bar.y, bar.error_y.array, bar.error_y.arrayminus) == ((2,), (2,), (1,))


def test_the_host_s_memory_is_not_given_as_that_of_a_model_on_a_gpu():
    result = nbkit.bench(hashing().llm(), **QUICK)
    infos = [nbkit.ModelInfo(source="m", backend=backend, device="cuda") for backend in ("llama_cpp", "transformers")]
    result = replace(result, rows=[replace(result.rows[0], model=info, peak_memory_bytes=10**9) for info in infos])
    assert result.to_frame().peak_memory_bytes.isna().tolist() == [True, False]
    assert "holds on a GPU" in result.notes[-1]


def test_a_model_with_no_files_has_no_memory_figure():
    result = nbkit.bench([hashing().llm(), hashing().llm()], **QUICK)
    frame = result.to_frame()
    assert frame.model.is_unique
    assert frame.peak_memory_bytes.isna().all()
    assert "memory is unknown" in result.notes[0]


def test_a_model_that_does_not_load_twice_is_timed_in_place(tiny_gguf, tmp_path):
    with nbkit.load(shutil.copy(tiny_gguf, tmp_path / "moved.gguf")) as llm:
        (tmp_path / "moved.gguf").unlink()
        result = nbkit.bench(llm, **QUICK)
    assert (len(result.rows[0].profiles), result.rows[0].peak_memory_bytes) == (1, None)
    assert "a second copy did not load" in result.notes[0]


def test_a_source_that_does_not_load_fails_only_its_rows(tmp_path):
    frame = nbkit.bench([tmp_path / "missing.gguf", hashing().llm()], **QUICK).to_frame()
    assert "no file or folder" in frame.error[0]
    assert frame.ttft_s[1] > 0
    with pytest.raises(NbkitError, match="no file or folder"):
        nbkit.bench(tmp_path / "missing.gguf", **QUICK)


def test_an_engine_s_failure_fails_only_its_row():
    frame = nbkit.bench({"bad": saying("a", MemoryError("full")).llm(), "good": hashing().llm()}, **QUICK).to_frame()
    assert "full" in frame.error[0]
    assert frame.error.isna()[1]


def test_a_process_that_dies_keeps_its_rows_so_far(tiny):
    before = children()

    def kill(state):
        if "100 prompt tokens, warming up" in state.label and "tiny" in state.label:
            (own,) = children() - before
            psutil.Process(own).kill()

    with progress.listening(kill):
        result = nbkit.bench({"tiny": tiny}, prompt_tokens=[1, 100], new_tokens=2, repeats=200)
    assert result.rows[0].error is None
    assert "SIGKILL" in result.rows[1].error


def test_an_interrupt_keeps_the_rows_so_far_and_leaves_no_process(tiny):
    def interrupt(state):
        if "16 prompt tokens" in state.label:
            raise KeyboardInterrupt

    before = children()
    with progress.listening(interrupt), pytest.raises(KeyboardInterrupt):
        nbkit.bench(tiny, **{**QUICK, "prompt_tokens": [8, 16]})
    assert ([row.prompt_tokens for row in Benchmark.last.rows], Benchmark.last.stop_reason) == ([8], "user")
    assert children() == before


def test_a_real_server_is_timed_cold(llama_server):
    with nbkit.load(llama_server) as llm:
        row = nbkit.bench(llm, prompt_tokens=40, new_tokens=3, repeats=3).to_frame().iloc[0]
    assert (row.read_tokens, row.cached_tokens) == (40, pytest.approx(0, abs=1))
    assert row.prefill_speed > 0
    assert np.isnan(row.peak_memory_bytes)


def test_a_server_without_a_tokenizer_gets_words_and_says_what_it_read():
    usage = {"choices": [], "usage": {"prompt_tokens": 30, "completion_tokens": 1}}
    server = Scripted([chunk("a", "stop"), usage, "data: [DONE]"])
    with server.serving() as url, nbkit.load(url) as llm:
        result = nbkit.bench(llm, **QUICK)
    warm_up, timed = (body["messages"][0]["content"] for body in server.bodies)
    assert (len(timed.split()), result.to_frame().read_tokens[0]) == (8, 30)
    assert warm_up != timed
    assert ["read_tokens" in result.notes[0], "early" in result.notes[1]] == [True, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": []}, "models is empty"),
        ({"models": [3]}, "a loaded language model or a source"),
        ({"prompt_tokens": ()}, "prompt_tokens is empty"),
        ({"prompt_tokens": [8, 0]}, "prompt_tokens must be"),
        ({"new_tokens": 0}, "new_tokens must be"),
        ({"repeats": 1.5}, "repeats must be"),
        ({"backends": "lama_cpp"}, "Did you mean llama_cpp"),
        ({"backends": "onnx"}, "applies to sources"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(NbkitError, match=message):
        nbkit.bench(**{"models": hashing().llm(), **options})


def test_names_stay_text_in_the_table_and_the_chart():
    result = nbkit.bench(dict.fromkeys(HOSTILE, hashing().llm()), **QUICK)
    table, chart = result._repr_mimebundle_(), result.plot()._repr_mimebundle_()
    for bundle in (table, chart):
        page = Page(bundle["text/html"])
        assert (page.tags - EXPORTED, page.attributes) == (set(), {"class", "style"})
        assert all(name in page.text for name in HOSTILE if name.isprintable())
        assert not set("\x1b\u202e") & set(page.text + bundle["text/plain"])
    labels = [text for bar in chart[PLOTLY]["data"] for text in (bar["name"], *bar["hovertext"])]
    assert not set("<$") & set("".join(labels).replace("<br>", ""))
    json.dumps(chart, allow_nan=False)
