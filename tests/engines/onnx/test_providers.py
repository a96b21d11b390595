"""ONNX Runtime GenAI's rules for appending tokens, laid over its real CPU generator.

In its generators.cpp, AppendTokens throws on a sequence that is not empty, unless the cache is on a device that
SupportsContinuousDecoding lists. DirectML and QNN are not among them.
"""

import json
import shutil

import onnxruntime_genai as og
import pytest
import transformers

import nbkit
from nbkit.sources import weights
from tests.support import reference as expected
from tests.support.reference import ids_of, logprobs_of

PROMPT = list(range(10, 40))


@pytest.fixture(scope="module")
def model(tiny_folder):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)


@pytest.fixture
def appended(monkeypatch):
    """The length of each append that was allowed."""
    lengths = []

    class Generator(og.Generator):
        def append_tokens(self, tokens):
            if self.token_count():
                raise RuntimeError(
                    "Continuous decoding is not supported on the selected device type (DirectML). "
                    "Please recreate the generator instance to avoid using continuous decoding."
                )
            lengths.append(len(tokens))
            super().append_tokens(tokens)

    monkeypatch.setattr(og, "Generator", Generator)
    return lengths


@pytest.fixture
def llm(tiny_folder, tmp_path, appended):
    """With search settings of its own, which must not change which token is fed."""
    folder = shutil.copytree(nbkit.convert(tiny_folder, "onnx"), tmp_path / "model")
    settings = json.loads((folder / "genai_config.json").read_text())
    settings["search"] |= {"do_sample": True, "top_k": 50, "repetition_penalty": 3.0, "no_repeat_ngram_size": 1}
    (folder / "genai_config.json").write_text(json.dumps(settings))
    with nbkit.load(folder, n_batch=8, n_ctx=64) as loaded:
        yield loaded


def assert_agrees(run, model):
    wanted = expected.logprobs(model, run.prompt_ids + ids_of(run))[-len(run.tokens) :]
    assert logprobs_of(run) == pytest.approx(wanted, abs=1e-3)


def test_a_prompt_is_read_once_and_its_answer_token_by_token(llm, model, appended):
    assert_agrees(llm.generate(PROMPT, seed=0, min_tokens=8, max_tokens=8), model)
    appended.clear()
    run = llm.generate([*PROMPT, 50], seed=0, min_tokens=64, max_tokens=64)
    assert_agrees(run, model)
    assert (appended, run.stop_reason) == ([31], "context")


def test_branches_drafts_and_batches_agree(llm, model):
    answer = llm.generate(PROMPT[:4], temperature=0, min_tokens=8, max_tokens=8)
    for run in [
        llm.branch(answer, 3, 50),
        llm.branch(answer, 5, 51),
        llm.generate([20, 21] * 8, accept=lambda token: token in (20, 21), draft=True, max_tokens=8),
        *llm.generate_batch([PROMPT, PROMPT[:20], PROMPT], seed=0, min_tokens=4, max_tokens=4),
    ]:
        assert_agrees(run, model)


def test_scores_agree_past_an_end_token(llm, model):
    scores = llm.score("one two</s> three see the sunset, a bee, a thread")
    assert 2 in ids_of(scores)
    assert logprobs_of(scores)[1:] == pytest.approx(expected.logprobs(model, ids_of(scores)), abs=1e-3)


def test_a_prompt_may_end_with_the_id_of_padding(tiny_folder, model):
    with nbkit.load(tiny_folder, backend="onnx") as llm:
        assert_agrees(llm.generate([*PROMPT, model.config.pad_token_id], min_tokens=2, max_tokens=2), model)


def test_a_model_that_reads_in_windows_is_scored_token_by_token(tiny_folder, model, appended, monkeypatch):
    """Only nbkit is told of the windows, since the runtime has them only for an NPU's graphs."""
    real = weights.read_settings

    def read(path):
        settings = real(path)
        if path.name == "genai_config.json":
            settings["model"]["decoder"]["sliding_window"] = {"window_size": 64}
        return settings

    monkeypatch.setattr(weights, "read_settings", read)
    with nbkit.load(tiny_folder, backend="onnx", n_batch=4) as llm:
        scores = llm.score("one two</s> three see the sunset")
    assert logprobs_of(scores)[1:] == pytest.approx(expected.logprobs(model, ids_of(scores)), abs=1e-3)
    assert appended == [1, ids_of(scores).index(2) + 1]
