"""`load(draft_model=...)` on real engines: the numbers, what is refused, and who closes what."""

import pickle
import threading

import pandas as pd
import peft
import pytest
import torch
import transformers

import nbkit
from nbkit.core import machine
from nbkit.decoding.pacing import Outlook, Pacer
from nbkit.models.base import client_of, open_models
from nbkit.models.loading import load_in_context
from nbkit.models.mapping.keys import model_digest
from tests.support import families, tiny
from tests.support import reference as expected
from tests.support.forking import forked_converters
from tests.support.kernel import Kernel
from tests.support.reference import SMOL, ids_of, logprobs_of
from tests.support.scripted import saying

PROMPT = [1, 11, 40, 41, 42]
GREEDY = {"temperature": 0, "max_tokens": 40, "min_tokens": 40}


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    """Four guesses in every round, whatever they cost."""
    monkeypatch.setattr(
        Pacer, "outlook", lambda self: Outlook((1,) * 5, (0.2,) * 5, 0, (0,) * 8, 1, 1e9, True) if self.step_s else None
    )
    monkeypatch.setattr("nbkit.decoding.guessing.LONGEST_GUESS", 4)
    monkeypatch.setattr("nbkit.decoding.guessing._OF_ANSWER", 1e9)


@pytest.fixture(scope="module", autouse=True)
def _quick_conversions():
    with forked_converters():
        yield


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """For a family, a model and a blurred copy, whose guesses are often right and often wrong."""

    def make(family):
        large, small = (tiny.saved_model(family, tmp_path_factory.mktemp(name)) for name in ("large", "small"))
        model, random = transformers.AutoModelForCausalLM.from_pretrained(small), torch.Generator().manual_seed(0)
        for weight in model.parameters():
            weight.data += 0.01 * torch.randn(weight.shape, generator=random)
        model.save_pretrained(small)
        return large, small

    made = {}
    return lambda family="llama": made.get(family) or made.setdefault(family, make(family))


def engine_threads():
    return sum(thread.name == "nbkit-engine" for thread in threading.enumerate())


@pytest.mark.parametrize(
    ("backend", "family"),
    [
        *(("transformers", each) for each in ("llama", "dropout", "sliding_window", "mixed_window")),
        ("llama_cpp", "llama"),
    ],
)
def test_tokens_and_numbers_are_the_large_models(backend, family, folders):
    large, small = folders(family)
    model = transformers.AutoModelForCausalLM.from_pretrained(large)
    options = {"backend": backend, "dtype": "float32"}
    with nbkit.load(large, **options) as plain, nbkit.load(large, draft_model=small, **options) as llm:
        for asked in (GREEDY, {**GREEDY, "temperature": 0.7, "seed": 3}):
            answer = llm.generate(PROMPT, **asked)
            assert ids_of(answer) == ids_of(plain.generate(PROMPT, **asked))
            wanted = expected.logprobs(model, PROMPT + ids_of(answer))[-40:]
            assert logprobs_of(answer) == pytest.approx(wanted, abs=2e-3)
            assert 0 < answer.profile.guessed_tokens < 31  # some were right, and some were taken back


@pytest.mark.parametrize("family", ["recurrent", "sliding_window"])
def test_any_model_may_guess_even_on_another_engine(family, folders):
    large = folders()[0]
    with nbkit.load(folders(family)[1]) as draft, nbkit.load(large, quant="f32") as plain:
        wanted = plain.generate(PROMPT, **GREEDY)
        with nbkit.load(large, backend="llama_cpp", quant="f32", draft_model=draft) as llm:
            answer = llm.generate(PROMPT, **GREEDY)
    assert (ids_of(answer), answer.notes) == (ids_of(wanted), ())


def test_the_135m_guesses_for_the_360m():
    asked = {"prompt": "def fibonacci(n):\n", "raw": True, "temperature": 0, "max_tokens": 20}
    with nbkit.load(SMOL.replace("135", "360"), backend="llama_cpp", n_ctx=64, draft_model=SMOL) as llm:
        answer = llm.generate(**asked)
        scored = llm.score(answer.text, prompt=asked["prompt"], raw=True)
    assert answer.profile.guessed_tokens > 8
    assert logprobs_of(answer) == pytest.approx(logprobs_of(scored), abs=0.15)


def test_a_source_is_closed_with_the_model_and_a_loaded_draft_is_not(folders):
    (large, small), before, listed = folders(), engine_threads(), len(open_models())
    with nbkit.load(large, draft_model=small) as llm:
        llm.without_heads([(0, 0)]).close()
        assert llm.generate(PROMPT, **GREEDY).profile.guessed_tokens
        assert (engine_threads(), len(open_models())) == (before + 2, listed + 1)
    assert engine_threads() == before
    with nbkit.load(small) as draft:
        nbkit.load(large, draft_model=draft).close()
        assert draft.generate(PROMPT, max_tokens=1).tokens
    with nbkit.load(large, draft_model=nbkit.load(small)) as llm:
        assert llm.generate(PROMPT, **GREEDY).profile.guessed_tokens
    assert engine_threads() == before


def test_a_draft_from_a_source_runs_where_the_model_does(folders, tiny_gguf):
    large, small = folders()
    for options, draft, backend in [({"quant": "q8_0"}, small, "llama_cpp"), ({}, tiny_gguf, "llama_cpp")]:
        with nbkit.load(large, n_ctx=100, draft_model=draft, **options) as llm:
            info = client_of(llm).runner().draft.runner().info
            assert (info.backend, info.n_ctx) == (backend, 100)


def test_what_cannot_work_is_refused_and_leaves_nothing_loaded(folders, tmp_path):
    (large, small), before = folders(), engine_threads()
    (closed := nbkit.load(small)).close()
    families.save("lfm2", hybrid := tmp_path / "hybrid", for_llama_cpp=True)
    with saying("a").llm() as other, nbkit.load(lambda image: "cat") as seeing:
        for source, options, message in [
            (large, {"draft_model": other}, "another tokenizer.*its token.*same family"),
            (large, {"draft_model": closed}, "has been closed. Load it again"),
            (large, {"draft_model": seeing}, "of the kind CVModel"),
            (large, {"draft_model": 3}, "draft_model must be a source"),
            (large, {"draft_model": tmp_path / "none"}, "The draft model did not load. There is no file"),
            (large, {"draft_model": small, "backend": "onnx"}, "cannot check.*transformers or llama_cpp"),
            (large, {"draft_model": small, "task": "embed"}, "embed generates none"),
            (large, {"draft_model": small, "n_ctx": 10_000}, "^n_ctx is 10000"),
            (folders("recurrent")[0], {"draft_model": small}, "recurrent state.*Leave out draft_model"),
            (hybrid, {"draft_model": hybrid, "backend": "llama_cpp", "quant": "f32"}, "recurrent state"),
        ]:
            with pytest.raises(nbkit.NbkitError, match=message):
                nbkit.load(source, **options)
    for thread in threading.enumerate():  # a load that fails does not wait for its thread
        if thread.name == "nbkit-engine" and engine_threads() > before:
            thread.join(1)
    assert engine_threads() == before


def test_the_memory_check_counts_both(folders, monkeypatch):
    large, small = folders()
    model = transformers.AutoModelForCausalLM.from_pretrained(large)
    shape, weights = model.config, 4 * model.num_parameters()
    cache = 100 * shape.num_hidden_layers * 2 * shape.num_key_value_heads * shape.head_dim * 4
    options, before = {"n_ctx": 100, "dtype": "float32"}, engine_threads()

    def with_room(size):  # each model that has loaded takes its weights; one that is loading has its thread already
        monkeypatch.setattr(machine, "available_memory", lambda: size - weights * max(engine_threads() - before - 1, 0))

    with_room(2 * weights + 5 * cache // 2)
    nbkit.load(large, draft_model=small, **options).close()
    with_room(2 * weights + 3 * cache // 2)
    nbkit.load(large, **options).close()
    with pytest.raises(nbkit.NbkitError, match=r"free beside its draft model.*leave out draft_model"):
        nbkit.load(large, draft_model=small, **options)


def test_a_base_model_guesses_for_its_adapter(folders, tmp_path):
    large = folders()[0]
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=2, lora_alpha=1, target_modules=["v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(large), settings).eval()
    model.save_pretrained(tmp_path)
    with nbkit.load(tmp_path) as plain, nbkit.load(tmp_path, draft_model=large) as llm:
        answer = llm.generate(PROMPT, **GREEDY)
        assert ids_of(answer) == ids_of(plain.generate(PROMPT, **GREEDY))
    assert logprobs_of(answer) == pytest.approx(expected.logprobs(model, PROMPT + ids_of(answer))[-40:], abs=2e-3)
    assert answer.profile.guessed_tokens


def test_a_checkpoint_and_rays_workers_know_nothing_of_the_draft(folders, tmp_path):
    (large, small), frame = folders(), pd.DataFrame({"text": ["one", "two"]})
    asked = {"checkpoint": tmp_path / "rows.jsonl", "temperature": 0, "max_tokens": 5}
    with nbkit.load(large) as plain, nbkit.load(large, draft_model=nbkit.load(small)) as llm:
        first = plain.map(frame, "{{text}}", **asked)
        assert llm.map(frame, "{{text}}", **asked)["output"].equals(first["output"])
        assert llm.stats.finished == 0
        assert client_of(llm).origin.config == client_of(plain).origin.config
        assert model_digest(client_of(llm)) == model_digest(client_of(plain))


def test_bench_takes_the_draft_along_or_stays_in_this_process(folders):
    large, small = folders()
    with nbkit.load(small) as draft, nbkit.load(large, draft_model=draft.without_heads([(1, 0)])) as llm:
        sent = pickle.dumps(client_of(llm).loaded_as)
    with load_in_context(*pickle.loads(sent), ()) as again:
        assert client_of(again).runner().draft.name.endswith("without head 1.0")
        assert again.generate(PROMPT, **GREEDY).profile.guessed_tokens
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(small), transformers.AutoTokenizer
    with nbkit.load(large, draft_model=nbkit.load(model, tokenizer=tokenizer.from_pretrained(small))) as llm:
        (row,) = nbkit.bench(llm, prompt_tokens=8, new_tokens=20, repeats=1).rows
        assert (row.profiles[0].guessed_tokens > 0, row.peak_memory_bytes) == (True, None)


def test_in_a_notebook(tiny_gguf):
    with Kernel() as kernel:
        kernel.check(f"%load_ext nbkit\n%model {tiny_gguf} --n-ctx 99 --as small")
        kernel.check(
            f"%model {tiny_gguf} --draft-model small --as llm\n%model {tiny_gguf} --draft-model small --as same"
        )
        assert kernel.value("llm is same")
        assert all("draft model" in kernel.check(line).text for line in ("%model llm", "%model"))
        assert " guessed · " in kernel.check("%%generate -t 0 -n 9\none two").text
        kernel.check("%unload small")
        assert "has been closed" in kernel.check("%%generate -t 0 -n 9 --min-tokens 9\none two").text
        kernel.check(f"%model --draft-model {tiny_gguf}")
        assert "has been closed" not in kernel.check("%%generate -t 0 -n 9 --min-tokens 9\none two").text
        kernel.check("import nbkit\n(row,) = nbkit.bench(llm, prompt_tokens=8, new_tokens=4, repeats=1).rows")
        assert kernel.value("row.peak_memory_bytes > 0 <= row.profiles[0].guessed_tokens")
