"""The real in-process engines, against transformers' own numbers."""

import gc
import weakref

import pytest
import torch
import transformers

import nbkit
from nbkit.decoding.logprobs import Measurement
from nbkit.engines.mlx.engine import MlxEngine
from tests.support import reference as expected
from tests.support import tiny
from tests.support.reference import QUESTION, SMOL, ids_of, logprobs_of

# Each engine in float32, and how far its logprobs may be from transformers'.
EXACT = {"transformers": 0.001, "llama_cpp": 0.01, "mlx": 0.001, "onnx": 0.001}


@pytest.fixture(scope="module", params=EXACT)
def llm(request):
    with nbkit.load(SMOL, backend=request.param, dtype="float32", n_ctx=1024) as model:
        yield model


@pytest.fixture(scope="module", params=EXACT)
def pieces_llm(request, tiny_folder):
    with nbkit.load(tiny_folder, backend=request.param, quant="fp32") as model:
        yield model


def close_to(values, llm):
    return pytest.approx(values, abs=EXACT[llm.info.backend])


def chat_ids(tokenizer, text):
    return tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)["input_ids"]


def test_greedy_decoding_matches_transformers(llm, reference, tokenizer):
    prompt_ids = chat_ids(tokenizer, QUESTION)
    ids, rows = expected.greedy(reference, prompt_ids, 40)
    generation = llm.generate(QUESTION, temperature=0, max_tokens=40)
    assert (generation.prompt_ids, ids_of(generation)) == (prompt_ids, ids)
    assert generation.text == tokenizer.decode(ids)
    assert logprobs_of(generation) == close_to(rows.max(-1).values.tolist(), llm)
    assert [t.entropy for t in generation.tokens] == close_to((-rows.exp() * rows).sum(-1).tolist(), llm)
    assert [top.logprob for t in generation.tokens for top in t.top] == close_to(
        rows.topk(5).values.flatten().tolist(), llm
    )


def test_repetition_penalty_matches_transformers(llm, reference, tokenizer):
    prompt = "one two one two one two"
    ids, _ = expected.greedy(reference, tokenizer.encode(prompt), 10, repetition_penalty=1.6)
    assert ids_of(llm.generate(prompt, raw=True, temperature=0, max_tokens=10, repetition_penalty=1.6)) == ids


def test_scores_match_transformers_across_chunks(llm, reference, tokenizer):
    text = "A fox 🦊 (狐) met สวัสดี,  twice.\n\n" + "The tide came in and the tide went out. " * 12
    ids, scores = tokenizer.encode(text), llm.score(text)
    assert (scores.text, ids_of(scores), scores.tokens[0].logprob) == (text, ids, None)
    assert logprobs_of(scores)[1:] == close_to(expected.logprobs(reference, ids), llm)
    loss = reference(torch.tensor([ids]), labels=torch.tensor([ids])).loss
    assert scores.perplexity == pytest.approx(loss.exp().item(), rel=1e-3)
    assert (llm.tokenize(text), llm.detokenize(ids), scores.profile.stop_reason) == (ids, text, "completed")


def test_scoring_an_answer_gives_its_own_logprobs(llm):
    generation = llm.generate(QUESTION, seed=1, max_tokens=16, system="Be brief.")
    for prompt, options in [(QUESTION, {"system": "Be brief."}), (generation.prompt_ids, {})]:
        scores = llm.score(generation.text, prompt=prompt, **options)
        assert ids_of(scores) == ids_of(generation)
        assert logprobs_of(scores) == close_to(logprobs_of(generation), llm)


@pytest.mark.parametrize(("prompt", "text"), [("We watched the sun", "set"), ("We watched the ", "sunset")])
def test_a_token_that_straddles_the_prompt_is_scored_and_flagged(llm, reference, tokenizer, prompt, text):
    ids = tokenizer.encode(prompt + text)
    (token,) = llm.score(text, prompt=prompt, raw=True).tokens
    assert (token.id, token.text, token.straddles) == (tokenizer.encode(" sunset")[0], text, True)
    assert token.logprob == close_to(expected.logprobs(reference, ids)[-1], llm)
    echoed = llm.score(text, prompt=prompt, raw=True, echo=True)
    assert (echoed.text, [t.straddles for t in echoed.tokens]) == (prompt + text, [False] * (len(ids) - 1) + [True])


def test_a_token_that_would_swallow_the_prompt_still_leaves_a_score(llm):
    assert len(llm.tokenize(" sunset")) == 1
    scores = llm.score("set", prompt=" sun", raw=True)
    assert scores.text == "set"
    assert scores.logprob < 0


@pytest.mark.parametrize(
    "options",
    [{"backend": "transformers", "dtype": "bfloat16"}, {"quant": "Q8_0"}, {"quant": "int4"}, {"backend": "mlx"}],
    ids=str,
)
def test_a_seed_gives_the_same_numbers_whatever_ran_before(options):
    story = "The tide came in and the tide went out. " * 6
    with nbkit.load(SMOL, n_ctx=512, n_batch=32, **options) as llm:
        runs = [llm.generate(story + end, seed=0, max_tokens=6) for end in ("Why?", "Why?", "When? " * 9, "Why?")]
    assert logprobs_of(runs[0]) == logprobs_of(runs[1]) == logprobs_of(runs[3])
    assert [run.profile.cached_tokens for run in runs] == [0, 64, 64, 64]


@pytest.mark.parametrize("backend", EXACT)
def test_sequences_side_by_side_match_sequences_alone(backend):
    prompts = ["Count to ten.", "Name a colour, and say why.", "Hello"]
    with nbkit.load(SMOL, backend=backend, dtype="float32", n_ctx=64, n_seq_max=3) as llm:
        alone = [llm.generate(prompt, temperature=0, max_tokens=8) for prompt in prompts]
        together = [stream.result() for stream in [llm.stream(p, temperature=0, max_tokens=8) for p in prompts]]
        assert list(map(ids_of, together)) == list(map(ids_of, alone))
        full = llm.generate([100] * 60, min_tokens=10)
        assert (len(full.tokens), full.stop_reason) == (4, "context")


def test_sentencepiece_keeps_leading_spaces(pieces_llm, tiny_tokenizer):
    wanted = tiny_tokenizer.convert_tokens_to_ids(["▁two", "▁thr", "ee"])
    tokens = [
        pieces_llm.generate("one", raw=True, accept=each.__eq__, max_tokens=1, top_logprobs=100).tokens[0]
        for each in wanted
    ]
    assert [token.text for token in tokens] == [" two", " thr", "ee"]
    words = [(top.text, tiny_tokenizer.convert_ids_to_tokens(top.id)) for top in tokens[0].top]
    spaced = [(text, piece) for text, piece in words if piece.startswith("▁")]
    assert spaced
    assert all(text == piece.replace("▁", " ") for text, piece in spaced)


def test_sentencepiece_texts_line_up(pieces_llm, tiny_tokenizer):
    text = "one 🦊 two\nthree"
    scores = pieces_llm.score(text)
    assert (scores.text, ids_of(scores)) == (text, tiny_tokenizer.encode(text))
    assert [token.logprob is None for token in scores.tokens[:2]] == [True, False]
    assert pieces_llm.detokenize(pieces_llm.tokenize(text)) == text
    for prompt in ("one", pieces_llm.generate("one", raw=True, max_tokens=1).prompt_ids):
        assert [pieces_llm.score(each, prompt=prompt, raw=True).text for each in (" two", "two")] == [" two", "two"]


@pytest.mark.parametrize(("prompt", "raw"), [("one", False), ("one", True), ("<s>one", True)])
def test_there_is_exactly_one_bos(pieces_llm, prompt, raw):
    ids = pieces_llm.generate(prompt, raw=raw, max_tokens=1).prompt_ids
    assert (ids[0], ids.count(1)) == (1, 1)


@pytest.mark.parametrize("end", [2, 9])
def test_every_declared_end_token_stops(pieces_llm, end):
    generation = pieces_llm.generate("one", accept=end.__eq__, max_tokens=3)
    assert (generation.stop_reason, generation.end_token.id, generation.tokens) == ("eos", end, [])


@pytest.mark.parametrize(
    ("backend", "family"),
    [*(("transformers", family) for family in tiny.FAMILIES), ("mlx", "recurrent")],
)
def test_other_families_match_a_plain_forward_pass(backend, family, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.saved_model(family, tmp_path))
    with nbkit.load(tmp_path, backend=backend, dtype="float32", n_batch=8) as llm:
        prompts = [list(range(10, 10 + length)) for length in (12, 13, 45, 45, 20)]
        runs = [llm.generate(prompt, seed=0, min_tokens=6, max_tokens=6) for prompt in prompts]
    for run in runs:
        wanted = expected.logprobs(model, run.prompt_ids + ids_of(run))[-6:]
        assert logprobs_of(run) == pytest.approx(wanted, abs=1e-3)
    assert runs[1].profile.cached_tokens == (0 if family in ("recurrent", "hybrid") else 8)


def test_a_recurrent_gguf_starts_afresh_when_it_cannot_rewind(tmp_path, tokenizer):
    model = tiny.random_model("recurrent", tokenizer).eval()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    with nbkit.load(tmp_path, backend="llama_cpp", quant="f32", n_batch=8, n_ctx=256) as llm:
        first, second = (llm.generate(list(range(50, 80)), seed=0, min_tokens=5, max_tokens=5) for _ in range(2))
    assert (logprobs_of(second), second.profile.cached_tokens) == (logprobs_of(first), 0)
    wanted = expected.logprobs(model, first.prompt_ids + ids_of(first))[-5:]
    assert logprobs_of(first) == pytest.approx(wanted, abs=0.01)


def test_a_model_in_memory_runs_as_it_is_now_and_without_dropout(tiny_tokenizer):
    model, prompt = tiny.random_model("dropout", tiny_tokenizer), list(range(10, 40))
    with nbkit.load(model, tokenizer=tiny_tokenizer, n_batch=8) as llm:
        llm.generate(prompt, max_tokens=1)
        model.transformer.h[0].mlp.register_forward_hook(lambda _, __, output: output * 0)
        after = llm.generate(torch.tensor([prompt]), min_tokens=1, max_tokens=1)
    assert model.training
    assert logprobs_of(after) == pytest.approx(expected.logprobs(model.eval(), prompt + ids_of(after))[-1:], abs=1e-3)


def test_only_the_models_own_end_tokens_end_an_answer(llm):
    assert llm.generate("<repo", raw=True, max_tokens=2, accept=(4).__eq__).text == "<reponame>" * 2


def test_characters_that_the_tokenizer_drops_are_reported(llm):
    assert "dropped characters" in llm.score("a\x04b").notes[0]
    with pytest.raises(nbkit.NbkitError, match="nothing to score"):
        llm.score("\x04")


def test_mlx_starts_on_a_token_before_it_is_read_unless_accept_is_given(tiny_folder, monkeypatch):
    events = []
    for owner, name in [(MlxEngine, "queue"), (Measurement, "step")]:
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, name=name, real=real: events.append(name) or real(*args))
    with nbkit.load(tiny_folder, backend="mlx") as llm:
        options = {"seed": 0, "min_tokens": 3, "max_tokens": 3, "repetition_penalty": 1.5}
        ahead = llm.generate("one", **options)
        assert events == ["queue", "step", "queue", "step", "step"]
        events.clear()
        assert logprobs_of(llm.generate("one", accept=lambda token: True, **options)) == logprobs_of(ahead)
        assert events == ["step"] * 3


def test_closing_frees_the_weights_though_an_error_and_results_remain(tiny_tokenizer):
    model = tiny.random_model("llama", tiny_tokenizer)
    llm = nbkit.load(model, tokenizer=tiny_tokenizer)
    kept = llm.generate("one", max_tokens=2, min_tokens=2)
    model.lm_head.register_forward_hook(lambda *_: 1 / 0)
    weights = weakref.ref(model.lm_head.weight)
    del model
    with pytest.raises(nbkit.NbkitError, match="ZeroDivisionError") as caught:
        llm.generate("one")
    assert weights() is not None
    llm.close()
    gc.collect()
    assert weights() is None
    assert "lm_head" in str(caught.value.__cause__)
    assert len(kept.tokens) == 2


def test_a_base_model_completes_raw_text():
    with nbkit.load("openai-community/gpt2") as llm:
        generation = llm.generate("One, two, three,", temperature=0, max_tokens=2)
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    assert (generation.prompt_ids, generation.text) == (tokenizer.encode("One, two, three,"), " four,")
