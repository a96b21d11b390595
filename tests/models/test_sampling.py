"""`llm.sample`, and its result and view."""

import json
import pickle
import re
import signal
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch

import nbkit
from nbkit import NbkitError, Samples
from nbkit.results.samples import default_vote
from tests.support import seeing, tiny
from tests.support.calling import QWEN, caller
from tests.support.hostile import HOSTILE
from tests.support.reference import SMOL
from tests.support.scripted import END, ByteVocabulary, ScriptedEngine, hashing, saying
from tests.support.thinker import AFTER_THINKING, QUESTION, WITHOUT_THINKING, saved_thinker

WHOLE = {"temperature": 1, "top_k": 0, "top_p": 1}


def speaking(replies, **options):
    """After a prompt that ends in a colon, it gives each of these replies with its probability."""

    def logits(history, _):
        said, row = bytes(history).partition(b":")[2], np.zeros(257)
        for reply, probability in replies.items():
            if reply.encode().startswith(said):
                row[[*reply.encode(), END][len(said)]] += probability
        return np.log(row)

    return ScriptedEngine(ByteVocabulary(), logits, **{"n_sequences": 8, **options})


RIVERS = {"Nile": 0.4, "the nile.": 0.2, "Niger": 0.3, "Let me think about that": 0.1}


@pytest.fixture(scope="module")
def rivers():
    return speaking(RIVERS).llm().sample("River:", n=600, max_tokens=12, seed=0, **WHOLE)


def test_shares_follow_the_model_and_cut_off_answers_are_apart(rivers):
    counts = Counter(each.text for each in rivers)
    assert [counts[reply[:12]] / 600 for reply in RIVERS] == pytest.approx(list(RIVERS.values()), abs=0.05)
    nile, niger = counts["Nile"] + counts["the nile."], counts["Niger"]
    assert rivers.groups[["count", "share"]].values.tolist() == [[n, n / (nile + niger)] for n in (nile, niger)]
    assert rivers.majority == next(each.text for each in rivers if "ile" in each.text)
    assert (rivers.agreement, rivers.cut_off) == (nile / (nile + niger), counts["Let me think"])
    assert rivers.to_frame().group.isna().sum() == rivers.cut_off
    assert f"{rivers.cut_off} cut off at max_tokens" in rivers._repr_mimebundle_()["text/plain"]


def test_forks_have_the_probabilities_of_their_tokens(rivers):
    forks, counts = rivers.forks.set_index(["before", "token"]), Counter(each.text for each in rivers)
    expected = {("", "N"): 0.7, ("Ni", "l"): 4 / 7, ("Ni", "g"): 3 / 7, ("", "t"): 0.2, ("", "L"): 0.1}
    assert forks.probability.to_dict() == pytest.approx(expected, abs=1e-5)
    assert forks.loc[("Ni", "g"), ["position", "count"]].tolist() == [2, counts["Niger"]]
    ended = speaking({"No": 0.75, "Not": 0.25}).llm().sample(":", n=30, seed=0, **WHOLE)
    assert dict(zip(ended.forks.token, ended.forks.probability, strict=True)) == pytest.approx({"": 0.75, "t": 0.25})


def test_cut_off_answers_are_grouped_only_if_none_finished_and_never_if_they_are_no_answer():
    llm = speaking(RIVERS).llm()
    begun = llm.sample("River:", n=40, max_tokens=2, seed=0, **WHOLE)
    assert (begun.majority, begun.cut_off, begun.groups["count"].sum()) == ("Ni", 40, 40)
    thinking = saying("<think>", "Hm", "</think>", "4").llm().sample("x", n=1, max_tokens=2)
    assert (thinking.majority, thinking.agreement, len(thinking.groups), thinking.cut_off) == (None, None, 0, 1)
    assert "No sample has an answer" in thinking._repr_mimebundle_()["text/plain"]


def test_a_key_groups_and_one_that_fails_loses_nothing():
    llm = speaking(RIVERS).llm()
    samples = llm.sample("River:", n=40, key=lambda gen: {"N": "N"}.get(gen.answer[0]), seed=0, **WHOLE)
    assert samples.groups[["key", "count"]].values.tolist() == [["N", sum(each.text[0] == "N" for each in samples)]]
    assert (llm.last_samples is samples, len(samples.regroup(None).groups)) == (True, 3)
    with pytest.raises(ZeroDivisionError):
        llm.sample("River:", n=5, key=lambda _: 1 / 0)
    assert len(llm.last_samples) == 5
    assert samples.regroup(lambda _: pd.NA).majority is None
    for never_equal in (lambda gen: re.search(".", gen.text), lambda gen: gen.text.lower):
        with pytest.raises(NbkitError, match="What key returns must be"):
            samples.regroup(never_equal)


def test_tool_calls_are_grouped_by_name_and_arguments():
    written = ['{"city": "Rome"}', '{"city": "Oslo", "days": 1}', '{"days":1,"city":"Oslo"}']
    replies = [f'<tool_call>\n{{"name": "weather", "arguments": {each}}}\n</tool_call>' for each in written]
    answers = tuple(map(caller(QWEN).says, [*replies, "Sunny."]))
    samples = Samples(generations=answers, n=4, seed=0, model=answers[0].model, _vote=default_vote(answers))
    assert samples.groups.answer.tolist() == ['weather(city="Oslo", days=1)', 'weather(city="Rome")', "Sunny."]


def test_seeds_derive_from_one():
    llm = hashing(n_sequences=4).llm()
    first = llm.sample("x", n=6, max_tokens=5)
    more, other = (llm.sample("x", n=9, max_tokens=5, seed=seed) for seed in (first.seed, first.seed + 1))
    assert [each.text for each in more[:6]] == [each.text for each in first]
    assert len({each.seed for each in [*more, *other]}) == 18


def test_choices_are_drawn_by_their_probabilities_unless_told_otherwise():
    llm, choices = speaking({"yes": 0.7, "no": 0.27, "eh": 0.03}).llm(), ["yes", "no", "eh"]
    samples = llm.sample(":", n=1000, choices=choices, seed=0)
    assert samples.groups.share.tolist() == pytest.approx([0.7, 0.27, 0.03], abs=0.03)
    greedy = llm.sample(":", n=9, choices=choices, config=nbkit.SamplerConfig(temperature=0))
    assert (greedy.agreement, "temperature=0" in greedy.notes[0]) == (1, True)


@pytest.mark.parametrize(
    ("options", "error"),
    [({"n": 1001}, "from 1 to 1,000"), ({"n": 0}, "n must"), ({"n": 2.5}, "n must"), ({"key": "x"}, "key must")],
)
def test_bad_arguments_are_refused_at_once(options, error):
    engine = hashing()
    with pytest.raises(NbkitError, match=error):
        engine.llm().sample("x", **options)
    assert not engine.calls


def test_an_interrupt_keeps_what_there_is():
    engine = speaking({"a": 0.5, "b" * 5000: 0.5}, n_sequences=16, delay=0.001)
    llm, feed = engine.llm(), engine.feed

    def interrupting(feeds):
        if len(engine.calls) == 5:
            signal.raise_signal(signal.SIGINT)
        return feed(feeds)

    engine.feed = interrupting
    with pytest.raises(KeyboardInterrupt):
        llm.sample(":", n=12, max_tokens=6000, seed=0, **WHOLE)
    kept = llm.last_samples
    assert Counter((each.text[0], each.stop_reason) for each in kept).keys() == {("a", "eos"), ("b", "user")}
    assert (len(kept), kept.majority, llm.stats.running) == (12, "a", 0)
    assert f"Interrupted. {kept.groups['count'][0]} of 12 samples" in kept._repr_mimebundle_()["text/plain"]


def test_a_failed_sample_is_apart_and_only_if_all_fail_is_it_an_error():
    engine = speaking({"a": 0.5, "bb": 0.5}, n_sequences=1)
    logits = engine.logits
    engine.logits = lambda history, count: 1 / 0 if history[-1] == ord("b") else logits(history, count)
    llm = engine.llm()
    samples = llm.sample(":", n=12, seed=0, **WHOLE)
    failed = [each for each in samples if each.stop_reason == "error"]
    assert (samples.groups["count"].tolist(), "engine failed" in failed[0].notes[-1]) == ([12 - len(failed)], True)
    with pytest.raises(NbkitError, match="engine failed"):
        llm.sample(":b", n=3)
    assert llm.last_samples is samples


def test_saving_and_pickling_keep_samples_and_groups(rivers, tmp_path):
    keyed, path = rivers.regroup(lambda gen: len(gen.answer)), tmp_path / "samples.json"
    keyed.save(path)
    for back in (Samples.load(path), pickle.loads(pickle.dumps(keyed))):
        assert list(back) == list(keyed)
        assert back._repr_mimebundle_() == keyed._repr_mimebundle_()
    path.write_text(json.dumps({**json.loads(path.read_text()), "vote": {"groups": [[600]]}}))
    with pytest.raises(NbkitError, match="damaged"):
        Samples.load(path)


def test_the_view_is_bounded_and_keeps_text_as_text():
    many = hashing(n_sequences=16).llm().sample("x", n=300, max_tokens=30)._repr_mimebundle_()
    assert len(many["text/html"]) < 100_000
    hostile = speaking({f"{text} {at}": 0.1 for at, text in enumerate(HOSTILE)}).llm().sample(":", n=50, seed=0)
    html, text = hostile._repr_mimebundle_().values()
    assert "&lt;img" in html
    assert not any(each in html for each in ("<img", "<b id", "<!--"))
    assert not any(each in html + text for each in "\x1b\u202e")


def assert_repeatable(llm, samples, prompt, **options):
    for each in samples:
        single = llm.generate(prompt, seed=each.seed, **options)
        assert single.text == each.text
        assert [t.logprob for t in each.tokens] == pytest.approx([t.logprob for t in single.tokens], abs=2e-3)


@pytest.mark.parametrize(
    ("backend", "family"),
    [(backend, "llama") for backend in ("transformers", "llama_cpp", "mlx", "onnx")]
    + [("transformers", family) for family in ("mixed_window", "hybrid", "recurrent")]
    + [("llama_cpp", "mixed_window")],
)
def test_on_every_engine_a_sample_is_what_its_seed_gives(backend, family, tmp_path):
    prompt = "the sun sets and the bee sees it " * 8
    with nbkit.load(tiny.saved_model(family, tmp_path), backend=backend, dtype="float32") as llm:
        samples = llm.sample(prompt, n=18, max_tokens=4, seed=0)
        sharing = samples[1:] if family == "llama" else samples[1:16]  # the others cannot go back to the prompt
        assert {each.profile.cached_tokens for each in sharing} == {len(samples[0].prompt_ids)}
        assert_repeatable(llm, samples, prompt, max_tokens=4)


def test_images_and_variants(tmp_path):
    seeing.saved_model("idefics3", tmp_path)
    prompt = [seeing.circle("red"), "What?"]
    with nbkit.load(tmp_path) as vlm:
        variant = vlm.without_heads([(0, 1)])
        samples = variant.sample(prompt, n=3, max_tokens=3, seed=0)
        assert_repeatable(variant, samples, prompt, max_tokens=3)
    samples.save(path := tmp_path / "samples.json")
    back = Samples.load(path)
    assert (back[2].images[0].tobytes(), back.model) == (samples[0].images[0].tobytes(), variant.info)
    assert sum("images" in each for each in json.loads(path.read_text())["generations"]) == 1


def test_each_sample_has_its_own_thought_and_only_answers_are_compared(tmp_path):
    options = {"think": True, "choices": [AFTER_THINKING, WITHOUT_THINKING], "temperature": 1.3, "max_tokens": 60}
    with nbkit.load(saved_thinker("opened", tmp_path)) as llm:
        samples = llm.sample(QUESTION, n=8, seed=0, **options)
        assert_repeatable(llm, samples, QUESTION, **options)
    assert (samples.majority, len({each.thinking for each in samples}) > 1) == (AFTER_THINKING, True)


def test_a_real_models_forks_and_json(reference):
    schema = {"type": "object", "properties": {"n": {"enum": [1, 2, 3]}}, "required": ["n"]}
    with nbkit.load(SMOL) as llm:
        samples = llm.sample("Name a fruit.", n=6, max_tokens=4, seed=0)
        objects = llm.sample("Pick 1, 2 or 3.", n=6, schema={**schema, "additionalProperties": False}, seed=0)
    assert objects.groups["count"].tolist() == [n for _, n in Counter(o.value["n"] for o in objects).most_common()]
    assert len(samples.forks) > 1
    for fork in samples.forks[samples.forks.token != ""].itertuples():
        tokens = next(each.tokens for each in samples if each.text.startswith(fork.before + fork.token))
        ids = [*samples[0].prompt_ids, *(token.id for token in tokens[: fork.position + 1])]
        with torch.no_grad():
            expected = reference(torch.tensor([ids[:-1]])).logits[0, -1].softmax(-1)[ids[-1]]
        assert fork.probability == pytest.approx(float(expected), abs=1e-3)


def test_on_a_server(llama_server):
    with nbkit.load(llama_server) as llm:
        samples = llm.sample("Name a fruit.", n=5, max_tokens=4, temperature=1.5, seed=0)
        coins = llm.sample("Heads or tails?", n=8, choices=["Heads", "Tails"], temperature=9, seed=0)
    assert (len({each.seed for each in samples}), len(samples.groups) > 1) == (5, True)
    assert (samples.forks.probability.notna().any(), len(coins.groups)) == (True, 2)
