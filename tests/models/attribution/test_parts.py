"""What is removed, what is refused and what is kept, on an engine whose every number depends on its whole prompt."""

import json
import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import log_softmax

import nbkit
from nbkit import Attribution, NbkitError
from nbkit.engines.runner import BackendRunner
from nbkit.plugin import Backend, Step
from tests.support.scripted import CHAT, hashing, saying
from tests.support.templates import templates

TEXT = "Owls hunt. Bees hum.\nWho hums?"
GREEDY = {"temperature": 0, "max_tokens": 3}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "user"},
    {"role": "assistant", "content": "Yes. No."},
    {"role": "user", "content": TEXT},
]


class Copier(Backend):
    capabilities = nbkit.Capabilities(logprobs=True, score=True)

    def stream(self, request):
        yield from (Step(piece=piece) for piece in (b"Be", b"es"))

    def score(self, request, text, echo):
        for letter in text:
            yield Step(piece=letter.encode(), logprob=-0.5 if letter in request.messages[0]["content"] else -2)


def chatting(template=CHAT):
    engine = hashing()
    engine.vocabulary.chat_template = template
    return engine


def logprob(engine, prompt, gen):
    history, total = list(prompt.encode()), 0
    for token in gen.tokens:
        total += log_softmax(engine.logits(history, 0))[token.id]
        history.append(token.id)
    return total


def test_listed_pieces_keep_their_order_and_nothing_else_is_deleted():
    llm = (engine := chatting()).llm()
    gen = llm.generate(TEXT, **GREEDY)
    why = llm.attribute(gen, parts=iter(["Who hums?", "ls hu"]))
    whole, no_question, no_middle, neither = (
        logprob(engine, f"[user]{text}[assistant]", gen)
        for text in (TEXT, "Owls hunt. Bees hum.\n", "Ownt. Bees hum.\nWho hums?", "Ownt. Bees hum.\n")
    )
    assert why.parts == ["Who hums?", "ls hu"]
    assert why.drops == pytest.approx([whole - no_question, whole - no_middle], abs=1e-4)
    assert why.alone == pytest.approx([no_middle - neither, no_question - neither], abs=1e-4)
    assert why.drops.dtype == why.alone.dtype == why.token_drops.dtype == np.float32


def test_what_precedes_a_part_is_not_read_again():
    llm, sentences = (engine := chatting()).llm(), [f"This is sentence {letter * 30}." for letter in "abcdefghij"]
    gen = llm.generate(" ".join(sentences), **GREEDY)
    engine.calls.clear()
    llm.attribute(gen)
    read, size = sum(len(feed.tokens) for call in engine.calls for feed in call), len(sentences[0]) + 1
    assert read < size * sum(range(10)) + 10 * size + 22 * 40  # what follows each, each alone, and the ends


def test_messages_are_read_out_of_a_prompt_that_does_not_record_them():
    llm = chatting().llm()
    for prompt, options in [(MESSAGES, {}), (MESSAGES[1:], {"system": "Be brief."}), (TEXT, {"raw": True})]:
        gen = llm.generate(prompt, **options, **GREEDY)
        expected, found = llm.attribute(gen), llm.attribute(replace(gen, _messages=None))
        assert found.to_frame().equals(expected.to_frame())
    with pytest.raises(NbkitError, match="cannot be told apart"):
        llm.attribute(llm.generate([1, 2, 3], **GREEDY))


def test_a_branch_a_choice_and_a_tools_result():
    llm = chatting().llm()
    branch = llm.branch(llm.generate(MESSAGES, **GREEDY), 1, "z")
    assert llm.attribute(branch, parts="Lines").parts == ["Be brief.", "user", "Yes. No.", *TEXT.split("\n")]
    chosen = llm.generate(TEXT, choices=["ab", "cd"], raw=True)
    assert llm.attribute(chosen).tokens == list(chosen.text)
    called = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    gen = llm.generate([MESSAGES[1], called, {"role": "tool", "content": {"a": "B. C."}}], **GREEDY)
    assert (why := llm.attribute(gen)).parts == ["user", '{"a": "B. C."}']
    assert why.drops.all()


def test_control_tokens_in_a_raw_prompt_are_no_parts():
    llm = chatting().llm()
    assert llm.attribute(llm.generate("<|user|>Hi. You<|end|>", raw=True, **GREEDY)).parts == ["Hi.", "You"]


def test_a_template_that_refuses_an_empty_turn():
    llm = (engine := chatting(templates()["mistralai-Ministral-3-14B-Reasoning-2512"])).llm()
    why = llm.attribute(gen := llm.generate(MESSAGES, **GREEDY), parts=["Yes. No."])
    spaced = gen.prompt.replace("Yes. No.", " ")
    assert why.drops == pytest.approx([logprob(engine, gen.prompt, gen) - logprob(engine, spaced, gen)], abs=1e-4)
    assert "a space is left" in why.notes[0]
    llm = (engine := chatting("{{ messages[0].content | trim or raise_exception('Empty') }}")).llm()
    gen, calls = llm.generate(TEXT, **GREEDY), len(engine.calls)
    with pytest.raises(NbkitError, match=r"with parts removed.*Empty"):
        llm.attribute(gen)
    assert len(engine.calls) == calls


def test_it_says_when_the_template_gives_another_prompt():
    gen = (llm := chatting(f"Monday{CHAT}").llm()).generate(TEXT, **GREEDY)
    assert llm.attribute(gen).notes == ()
    assert "another prompt" in chatting(f"Friday{CHAT}").llm().attribute(gen).notes[0]


def test_a_thought_ends_a_sentence_and_the_tags_of_an_earlier_one_are_no_parts(tmp_path):
    llm = saying("<think>", "Hm.", "</think>", "So.", chat_template=CHAT).llm()
    earlier = {"role": "assistant", "content": "<think>Well</think>Yes."}
    why = llm.attribute(llm.generate([MESSAGES[1], earlier, MESSAGES[1]]))
    assert why.parts == ["user", "Well", "Yes.", "user"]
    assert "think=False" in why.notes[0]
    why.save(tmp_path / "why.json")
    assert Attribution.load(tmp_path / "why.json").sources["sentence"].tolist() == ["<think>Hm.</think>", "So."]


def test_an_answer_without_ids_is_tokenized_here():
    llm = chatting().llm()
    gen = llm.generate(TEXT, **GREEDY)
    chunked = replace(gen, tokens=[nbkit.Token(None, gen.text, 0)], prompt_ids=None)
    assert np.array_equal(llm.attribute(chunked).token_drops, llm.attribute(gen).token_drops)


def test_a_plugin_that_scores_text():
    llm = nbkit.LLM(BackendRunner(Copier("copier", nbkit.ModelConfig())))
    why = llm.attribute(llm.generate(TEXT))
    assert why.token_drops.tolist() == [[0, 0], [3, 1.5], [0, 0]]
    assert why.alone.tolist() == [1.5, 6, 1.5]
    assert why.sources.values.tolist() == [["Bees", 1, "Bees hum.", 4.5, 6]]


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        (["hum"], "more than once"),
        (["Cats"], "'Cats' is not in the prompt"),
        (["[user]"], "not in the prompt"),
        (["Owls hunt", "hunt. Bees"], "overlap"),
        (["Owls", "Owls"], "overlap"),
        ([], "none of them empty"),
        ([""], "none of them empty"),
        ([3], "list of texts"),
        (None, "parts must be"),
        ("sentenses", "Did you mean sentences"),
        ("Owls hunt.", "pass a list"),
        (map(str, range(10**9)), "over 500 pieces"),
    ],
)
def test_bad_parts_are_refused_before_any_work(parts, cause):
    llm = (engine := chatting()).llm()
    gen, calls = llm.generate(TEXT, **GREEDY), len(engine.calls)
    with pytest.raises(NbkitError, match=cause):
        llm.attribute(gen, parts=parts)
    assert len(engine.calls) == calls


def test_other_refusals():
    llm = chatting().llm()
    gen = llm.generate("a " * 501, **GREEDY)
    foreign = replace(gen, tokens=[replace(token, id=token.id + 1) for token in gen.tokens])
    mute = Copier("mute", nbkit.ModelConfig())
    mute.capabilities = nbkit.Capabilities()
    for model, answer, cause in [
        (llm, gen, "501 words, and the limit is 500"),
        (llm, "text", "a Generation"),
        (llm, replace(gen, tokens=[]), "no answer"),
        (llm, foreign, "in the tokens of"),
        (llm, llm.generate(" ", **GREEDY), "no parts"),
        (nbkit.LLM(BackendRunner(mute)), gen, "cannot score"),
    ]:
        with pytest.raises(NbkitError, match=cause):
            model.attribute(answer, parts="words")


def test_a_failure_keeps_the_parts_that_were_reached():
    llm = (engine := chatting()).llm()
    gen, logits = llm.generate(TEXT, **GREEDY), engine.logits
    whole = llm.attribute(gen)
    engine.logits = lambda history, count: logits(history, count) if b"Owls" in bytes(history) else 1 / 0
    with pytest.raises(NbkitError, match="division by zero"):
        llm.attribute(gen)
    kept = llm.last_attribution
    assert (kept.complete, whole.complete) == (False, True)
    assert np.array_equal(kept.drops, [math.nan, *whole.drops[1:]], equal_nan=True)
    assert "Failed: 2 of 6" in kept._repr_mimebundle_()["text/plain"]


def test_it_is_saved_and_pickled_whole(tmp_path):
    llm, path = chatting().llm(), tmp_path / "why.json"
    why = llm.attribute(llm.generate(MESSAGES, **GREEDY))
    why.token_drops[0], why.token_alone[1, 0] = math.nan, math.inf
    why.save(path)
    for again in (Attribution.load(path), pickle.loads(pickle.dumps(why))):
        assert again.to_frame().equals(why.to_frame())
        assert again._repr_mimebundle_() == why._repr_mimebundle_()
    stored = json.loads(path.read_text())
    for change, cause in [({"parts": ["a"]}, "damaged"), ({"token_drops": []}, "damaged"), ({"version": 9}, "Upgrade")]:
        path.write_text(json.dumps(stored | change))
        with pytest.raises(NbkitError, match=cause):
            Attribution.load(path)
