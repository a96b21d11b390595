"""Branching, the sampling lab, and comparing models."""

import math
import pickle
import tracemalloc

import numpy as np
import pytest
import transformers

import nbkit
from nbkit import Generation, NbkitError
from nbkit.widgets.sampling_lab import Lab
from tests.support import reference as expected
from tests.support.http_stand_ins import Scripted, chunk
from tests.support.reference import QUESTION, SMOL, ids_of, logprobs_of
from tests.support.scripted import ByteVocabulary, ScriptedEngine, hashing, saying

TEXT = "The lighthouse keeper climbed the stairs each night, and counted every step aloud. " * 5


@pytest.fixture(scope="module")
def llm():
    with nbkit.load(SMOL, backend="transformers", dtype="float32", n_batch=16) as model:
        yield model


def test_branching_at_an_answers_own_token_repeats_it_from_the_cache(llm, tmp_path):
    answer = llm.generate(QUESTION, temperature=0, max_tokens=40)
    answer.save(tmp_path / "g.json")
    branch = llm.branch(Generation.load(tmp_path / "g.json"), 35, answer.tokens[35].id)
    assert (ids_of(branch), branch.prompt) == (ids_of(answer), answer.prompt)
    assert logprobs_of(branch) == pytest.approx(logprobs_of(answer), abs=1e-3)
    assert (branch.profile.prompt_tokens - branch.profile.cached_tokens, branch.profile.generated_tokens) == (1, 5)
    assert [token.forced for token in branch.tokens].index(True) == 35


def test_a_branch_goes_on_as_transformers_would(llm, reference):
    answer = llm.generate(QUESTION, temperature=0, max_tokens=12)
    branch = llm.branch(answer, 3, " greenish")
    given = len(llm.tokenize("The sky is greenish"))
    assert branch.text.startswith("The sky is greenish")
    assert (
        ids_of(branch)[given:] == expected.greedy(reference, answer.prompt_ids + ids_of(branch)[:given], 12 - given)[0]
    )
    wanted = expected.logprobs(reference, answer.prompt_ids + ids_of(branch))[-12:]
    assert logprobs_of(branch) == pytest.approx(wanted, abs=1e-3)


@pytest.mark.parametrize("at", [0, 7, 19])
def test_a_sampled_answer_repeats_too_and_later_runs_are_as_if_cold(at):
    llm, options = hashing(chunk=4).llm(), {"seed": 3, "max_tokens": 20, "frequency_penalty": 0.5}
    answer = llm.generate("a" * 9, **options)
    assert llm.branch(answer, at, answer.tokens[at].id).text == answer.text
    longer = llm.generate("a" * 9 + answer.text, **options)
    assert longer.text == hashing(chunk=4).llm().generate("a" * 9 + answer.text, **options).text


def test_branching_inside_a_character_is_safe():
    llm = saying(b"\xf0\x9f", b"\xa6", b"\x8a").llm()
    assert llm.branch(llm.generate("x"), 2, 0x81, max_tokens=3).text == "🦁"


def test_a_branch_keeps_its_constraint_and_refuses_what_cannot_be():
    llm = hashing().llm()
    answer = llm.generate("x", regex="[ab]c[de]", max_tokens=3)
    assert llm.branch(answer, 0, "b").text[:2] == "bc"
    for at, token, message in [(1, "z", "regex does not allow 'z'"), (4, "a", "at must be"), (0, 9999, "no token id")]:
        with pytest.raises(NbkitError, match=message):
            llm.branch(answer, at, token)
    with pytest.raises(NbkitError, match="Use that model"):
        llm.branch(saying("other").llm().generate("x"), 0, "a")


def test_under_choices_branches_and_the_lab_follow_whole_choices():
    llm = ScriptedEngine(ByteVocabulary(), lambda history, _: np.random.default_rng(history).normal(size=257)).llm()
    answer = llm.generate("x", choices=["ab", "ac", "b"], temperature=0)
    shares = answer.choice_probs
    assert answer.profile.decoding_speed is None
    assert llm.branch(answer, 0, answer.tokens[0].id).text == answer.text
    assert llm.branch(answer, 0, "a").text == max(["ab", "ac"], key=shares.get)
    rows = Lab(llm, answer, 0).table({"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0})["rows"]
    drawn = {row["label"]: row["drawn"] for row in rows if row["drawn"]}
    assert drawn
    assert all(share == pytest.approx(sum(p for c, p in shares.items() if c[0] == k)) for k, share in drawn.items())


def test_forced_text_is_never_cut_by_the_parents_limit():
    llm = hashing().llm()
    assert llm.branch(llm.generate("x", max_tokens=3), 2, "longer").text[2:] == "longer"


def test_the_lab_shows_real_logits_through_transformers_own_filters(llm, reference):
    answer = llm.generate(QUESTION, temperature=0, max_tokens=9)
    row = expected.rows(reference, answer.prompt_ids + ids_of(answer)[:7])[-1:]
    table = Lab(llm, answer, 7).table({"temperature": 1.4, "top_k": 6, "top_p": 0.9, "min_p": 0})
    warped = transformers.TopPLogitsWarper(0.9)(None, transformers.TopKLogitsWarper(6)(None, row / 1.4))[0].softmax(0)
    ids = [each["id"] for each in table["rows"]]
    assert ids == row[0].topk(10).indices.tolist()
    assert [each["raw"] for each in table["rows"]] == pytest.approx(row[0, ids].exp().tolist(), abs=1e-4)
    assert [each["drawn"] for each in table["rows"]] == pytest.approx(warped[ids].tolist(), abs=1e-4)
    assert table["candidates"] == (warped > 0).sum()


def test_compare_tells_engines_from_quantizations(llm):
    others = {
        "gguf": ("llama_cpp", "f32"),
        "onnx": ("onnx", "fp32"),
        "q8": ("llama_cpp", "q8_0"),
        "int4": ("onnx", "int4"),
    }
    models = {
        name: nbkit.load(SMOL, backend=backend, quant=quant, n_ctx=256) for name, (backend, quant) in others.items()
    }
    comparison = nbkit.compare({"full": llm, **models}, text=TEXT)
    summary = comparison.summary
    assert list(summary.index) == ["full", *others]
    assert (summary.kl_mean[["full", "gguf", "onnx"]] < 1e-4).all()
    assert 1e-4 < summary.kl_mean["q8"] < summary.kl_mean["int4"] / 10
    assert summary.perplexity["full"] == pytest.approx(llm.score(TEXT).perplexity, rel=1e-4)
    assert summary.top1_agreement["int4"] < summary.top1_agreement["onnx"] == 1
    assert summary.memory_bytes["q8"] < summary.memory_bytes["full"] / 3
    assert (summary.decoding_speed > 0).all()
    assert "Worst tokens" in comparison._repr_mimebundle_()["text/html"]
    assert pickle.loads(pickle.dumps(comparison)).summary.equals(summary)


def test_kl_matches_a_direct_calculation(tiny_folder, tiny_tokenizer):
    one, other = (transformers.AutoModelForCausalLM.from_pretrained(tiny_folder) for _ in range(2))
    other.model.layers[0].mlp.down_proj.weight.data *= 0.8
    models = {name: nbkit.load(model, tokenizer=tiny_tokenizer) for name, model in {"one": one, "other": other}.items()}
    comparison = nbkit.compare(models, prompt="one two", max_tokens=150, min_tokens=150)
    answer = comparison.answers["one"]
    p, q = (expected.rows(model, answer.prompt_ids + ids_of(answer))[-151:-1].numpy() for model in (one, other))
    frame = comparison.to_frame().query("model == 'other'")
    assert frame.kl.tolist() == pytest.approx((np.exp(p) * (p - q)).sum(-1).tolist(), abs=1e-4)
    assert frame.top1_agrees.tolist() == (p.argmax(-1) == q.argmax(-1)).tolist()
    assert frame.delta_logprob.tolist() == pytest.approx((q - p)[range(150), ids_of(answer)].tolist(), abs=1e-3)


def test_what_cannot_be_compared_is_missing_and_explained(llm, tiny_folder):
    with Scripted([chunk("Hi", "stop")]).serving() as url:
        models = {"smol": llm, "tiny": nbkit.load(tiny_folder), "served": nbkit.load(url)}
        comparison = nbkit.compare(models, prompt="Hello", max_tokens=5)
    summary = comparison.summary
    assert summary.loc[["tiny", "served"], ["kl_mean", "top1_agreement", "perplexity"]].isna().all(axis=None)
    assert (
        summary.bits_per_byte["tiny"] > summary.bits_per_byte["smol"],
        math.isnan(summary.bits_per_byte["served"]),
    ) == (True, True)
    assert ["another tokenizer" in comparison.notes[0], "cannot score" in comparison.notes[1]] == [True, True]
    assert comparison.answers["served"].text == "Hi"


def test_comparing_holds_only_a_window_of_rows():
    vocabulary = ByteVocabulary([b"x"] * 20_000)
    row = np.linspace(0, 1, vocabulary.size)
    engines = {name: ScriptedEngine(vocabulary, lambda *_: row) for name in "ab"}
    tracemalloc.start()
    nbkit.compare({name: engine.llm() for name, engine in engines.items()}, text="x" * 1500)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1500 * vocabulary.size * 4 / 3  # a third of one model's rows
    assert sum(len(feed.tokens) for (feed,) in engines["b"].calls) < 1600
