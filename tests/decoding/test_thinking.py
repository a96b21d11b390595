"""Thinking under stops, constraints, scoring, branches, chats and tables. Scripted engines say the odd things."""

import json
import pickle

import hypothesis.strategies as st
import numpy as np
import pandas as pd
import pytest
from hypothesis import given

import nbkit
from nbkit import Generation, NbkitError
from nbkit.core.thinking import ReplyFormat
from nbkit.decoding.detokenizer import Detokenizer, Step
from nbkit.models.chat import Chat, begin_turn
from nbkit.widgets.sampling_lab import Lab
from tests.support.scripted import CHAT, END, ByteVocabulary, ScriptedEngine, saying

OPEN = CHAT + "{{ '<think>\n' }}"
HARMONY = ["<|channel|>", "analysis", "<|message|>", "Hm.", "<|end|>", "<|start|>", "assistant", "<|channel|>", "final"]
WRAPPED = (
    "{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' %}<t>{{ m.reasoning_content }}</t><a>"
    "{{ m.content }}</a>{% else %}{{ m.content }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def thinker(*pieces, template=OPEN):
    """It says these in a thought. After that it likes `a` if it thought `Hm`, or else `b`, and then it ends."""
    vocabulary = ByteVocabulary([piece.encode() for piece in pieces], template)

    def logits(history, _):
        reply = b"".join(map(vocabulary.piece, history)).rpartition(b"[assistant]<think>\n")[2]
        thought, closed, answer = reply.partition(b"</think>")
        row = np.zeros(vocabulary.size)
        if not closed:
            row[END + 1 + min(len(pieces) - 1, sum(token > END for token in history))] = 30
        elif answer.strip():
            row[END] = 30
        else:
            row[ord("a" if b"Hm" in thought else "b")] = 2
        return row

    return ScriptedEngine(vocabulary, logits, n_ctx=400).llm()


def test_channels_are_split_even_with_no_template():
    gen = saying(*HARMONY, "<|message|>", "Oslo", "\n", "x").llm().generate("x", stop="\n")
    assert (gen.thinking, gen.answer, gen.stop_reason) == ("Hm.", "Oslo", "stop_sequence")


def test_a_tag_counts_if_the_model_has_a_token_for_it():
    pieces = ["Hm.", "<|end_of_thought|>", "Oslo"]
    assert saying("<|begin_of_thought|>", *pieces).llm().generate("x").answer == "Oslo"
    assert saying("<reasoning", ">", "Hm.", "</reasoning>").llm().generate("x").thinking is None


def test_stops_apply_to_the_answer():
    llm = saying("\n", "<think>", "a", "\n", "b", "</think>", "\n", "c", "\n", "d").llm()
    gen = llm.generate("x", stop=["\n", "b"])
    assert (gen.thinking, gen.answer, gen.stop_reason) == ("a\nb", "c", "stop_sequence")
    by_id = llm.generate("x", stop=[END + 4, END + 7, END + 9])
    assert (by_id.answer, by_id.end_token.id) == ("c", END + 9)


@pytest.mark.parametrize("stop", ["</think>", END + 3])
def test_a_stop_that_names_the_end_of_the_thought_keeps_only_that(stop):
    gen = saying("<think>", "Hm.", "</think>", "Oslo").llm().generate("x", stop=stop)
    assert (gen.thinking, gen.answer, gen.answered, gen.stop_reason) == ("Hm.", "", False, "stop_sequence")


@pytest.mark.parametrize(("pieces", "text"), [(["\n"], ""), (["<", "b"], "<"), (["\n"] * 50, ""), (["[", "a\n"], "[a")])
def test_what_might_have_opened_a_thought_is_still_searched(pieces, text):
    gen = saying(*pieces).llm().generate("x", stop=["\n", "b"])
    assert (gen.text, gen.stop_reason) == (text, "stop_sequence")


@given(st.text("ab\n<", max_size=8), st.text("ab\n<", max_size=8), st.sets(st.integers(0, 60)), st.booleans())
def test_a_stop_cuts_the_answer_alone_however_the_reply_is_split(thought, answer, cuts, wrapped):
    known = ReplyFormat(opening="<t>\n", closing="\n</t>", gap="<x>" if wrapped else "\n")
    reply, answer = f"<t>{thought}</t>{known.gap}{answer}", answer.lstrip()
    detokenizer, edges = Detokenizer(["\n", "ab"]), sorted({0, *cuts, 99})
    detokenizer.format = known
    any(detokenizer.add(Step(piece=reply[a:b].encode())) for a, b in zip(edges, edges[1:], strict=False))  # noqa: RUF007
    detokenizer.close()
    kept = answer.replace("ab", "\n").partition("\n")[0]
    assert "".join(token.text for token in detokenizer.tokens) == reply[: len(reply) - len(answer)] + kept


def test_an_answer_that_never_began_says_so():
    llm = saying("Hm", "m", "</think>", "\n", "Oslo", chat_template=OPEN).llm()
    for count in (2, 4):
        gen = llm.generate("x", max_tokens=count)
        assert (gen.answer, gen.answered, gen.incomplete, gen.confidence) == ("", False, True, None)
        assert "never began" in gen.heatmap().text
        assert "Raise max_tokens" in gen.heatmap().html
    assert "never began" in saying("Hm", chat_template=OPEN).llm().generate("x").notes[-1]
    frame = pd.DataFrame({"land": ["Norway"], "answer": ["Oslo"]})
    row = llm.map(frame, "{{land}}", max_tokens=2).iloc[0]
    assert (row["output"], row["stop_reason"]) == (None, "length")
    assert "never began" in row["error"]
    assert nbkit.evaluate(llm, frame, "{{land}}").score == 1
    with pytest.raises(NbkitError, match="never began"):
        nbkit.evaluate(llm, frame, "{{land}}", max_tokens=2)
    chat = Chat()
    begin_turn(chat, "cell", "x", None).answer(llm.generate("x", max_tokens=2))
    assert chat == []


def test_confidence_is_the_answer_s():
    gen = thinker("Hm", "</think>").generate("x", temperature=0)
    assert (gen.thinking, gen.answer) == ("Hm", "a")
    assert gen.confidence == pytest.approx(np.exp(2) / (np.exp(2) + 258))


CONSTRAINTS = [{"choices": ["a", "b"]}, {"regex": "[ab]"}, {"grammar": 'root ::= "a" | "b"'}]


@pytest.mark.parametrize("constraint", CONSTRAINTS)
def test_an_open_thought_is_closed_before_a_constraint(constraint):
    gen = thinker("Hm", "</think>").generate("x", temperature=0, **constraint)
    assert (gen.prompt, gen.text) == ("[user]x[assistant]<think>\n\n</think>\n\n", "b")
    assert (gen.thinking, gen.answer, gen.incomplete) == (None, "b", False)


@pytest.mark.parametrize("closing", [["</think>"], ["</th", "ink>\n"], ["</think", ">No"], ["</think>\n\n"]])
@pytest.mark.parametrize("constraint", CONSTRAINTS)
def test_with_think_the_constraint_starts_after_the_thought(constraint, closing):
    gen = thinker("Hm", *closing).generate("x", temperature=0, think=True, **constraint)
    assert (gen.text, gen.thinking, gen.answer, gen.incomplete) == ("Hm</think>\n\na", "Hm", "a", False)
    assert not gen.tokens[0].forced
    if gen.choice_probs:
        assert gen.choice_probs["a"] == pytest.approx(np.exp(2) / (np.exp(2) + 1))


def test_a_schema_after_a_thought_has_a_value_unless_it_is_cut_off():
    llm, options = thinker("Hm", "</think>"), {"schema": {"const": {"n": 1}}, "think": True}
    assert llm.generate("x", **options).value == {"n": 1}
    cut = llm.generate("x", max_tokens=1, **options)
    assert (cut.value, cut.incomplete, cut.choice_probs) == (None, True, None)
    assert llm.map(pd.DataFrame({"a": [1]}), "{{a}}", **options)["value"].tolist() == [{"n": 1}]


@pytest.mark.parametrize("constraint", [{"choices": ["a", "aa"]}, {"regex": "a+"}])
def test_the_tag_that_closes_a_wrapped_answer_may_end_it(constraint):
    class Wrapping(ByteVocabulary):
        def encode(self, text, *, add_special=False):
            return [END + 1] if text == "</a>" else super().encode(text)

    def logits(history, _):
        row = np.zeros(END + 2)
        row[[ord("a"), END, END + 1]] = (10, 0, 20) if history[-2:] == list(b">a") else (10, 15, 0)
        return row

    llm = ScriptedEngine(Wrapping([b"</a>"], WRAPPED), logits).llm()
    gen = llm.generate("x", temperature=0, **constraint)
    assert (gen.prompt, gen.answer, gen.end_token.text) == ("[user]x[assistant]<t></t><a>", "a", "</a>")


def test_a_text_is_scored_as_the_answer():
    llm, likely, unlikely = thinker("Hm", "</think>"), 2 - np.log(np.exp(2) + 258), -np.log(np.exp(2) + 258)
    assert [llm.score(text, prompt="x").logprob for text in "ab"] == pytest.approx([unlikely, likely])
    after = llm.score("a", prompt="x", think=True)
    assert (after.prompt, after.logprob) == ("[user]x[assistant]<think>\nHm\n</think>\n\n", pytest.approx(likely))
    for think in (None, True):  # a whole reply brings its own thought
        assert llm.score("Hm</think>a", prompt="x", think=think).prompt == "[user]x[assistant]<think>\n"
    with pytest.raises(NbkitError, match="never came to an answer"):
        thinker("Hm").score("a", prompt="x", think=True)


def test_letters_are_weighed_after_the_thought():
    vocabulary = ByteVocabulary([b"Hm", b"</think>"], OPEN)

    def logits(history, _):
        reply, row = b"".join(map(vocabulary.piece, history)).rpartition(b"<think>\n")[2], np.zeros(vocabulary.size)
        row[{b"": END + 1, b"Hm": END + 2}.get(reply, ord("B" if b"Hm" in reply else "A"))] = 9
        return row

    frame = pd.DataFrame({"q": ["?"], "choices": [["x", "y"]], "answer": ["B"]})
    llm = ScriptedEngine(vocabulary, logits).llm()
    assert [nbkit.evaluate(llm, frame, "{{q}}", think=think).score for think in (False, True)] == [0, 1]


@pytest.mark.parametrize("constraint", CONSTRAINTS)
def test_a_branch_in_the_thought_is_free_and_one_in_the_answer_is_held(constraint):
    llm = thinker("Hm", "</think>")
    gen = llm.generate("x", temperature=0, think=True, **constraint)
    assert llm.branch(gen, 0, "So").text == "SoHm</think>\n\na"
    assert llm.branch(gen, 0, "So</think>").text == "So</think>\n\nb"
    assert llm.branch(gen, 4, "b").text == "Hm</think>\n\nb"
    with pytest.raises(NbkitError, match=r"Branch on"):
        llm.branch(gen, 4, "c")
    greedy = {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0}
    drawn = [[row["id"] for row in Lab(llm, gen, at).table(greedy)["rows"] if row["drawn"]] for at in (0, 4)]
    assert drawn == [[END + 1], [ord("a")]]


def test_a_begun_thought_is_carried_on():
    llm = thinker("Hm", "</think>")
    for begun in ({"content": "<think>\nSo"}, {"content": None, "reasoning_content": "So"}):
        gen = llm.generate([{"role": "user", "content": "x"}, {"role": "assistant", **begun}], temperature=0)
        assert (gen.prompt, gen.thinking, gen.answer) == ("[user]x[assistant]<think>\nSo", "Hm", "a")


def test_the_split_is_stored(tmp_path):
    gen = saying("<t>", "Hm", "</t><a>", "Oslo", "</a>", chat_template=WRAPPED).llm().generate("x")
    gen.save(tmp_path / "gen.json")
    for again in (Generation.load(tmp_path / "gen.json"), pickle.loads(pickle.dumps(gen))):
        assert (again.thinking, again.answer, again) == ("Hm", "Oslo", gen)


def test_a_thought_stored_in_version_2_is_still_split(tmp_path):
    saying("Hm", "</think>", "Oslo", chat_template=OPEN).llm().generate("x").save(path := tmp_path / "gen.json")
    data = json.loads(path.read_text())
    del data["reply_format"], data["config"]["template_args"]
    path.write_text(json.dumps({**data, "version": 2}))
    assert (Generation.load(path).thinking, Generation.load(path).answer) == ("Hm", "Oslo")


def test_a_comparison_reads_a_cut_off_thought_as_one():
    llm = thinker("Hm", "m", "m", "</think>")
    other = ScriptedEngine(
        vocabulary := ByteVocabulary([], "[x]" + OPEN), lambda ids, _: np.eye(END + 1)[ids[-2]]
    ).llm()
    assert vocabulary.size == END + 1
    reading = nbkit.compare({"a": llm, "b": other}, prompt="x", max_tokens=2).readings[1]
    assert reading.tokens[0].top[0].text == ">"  # from `<think>\n`, and not from the blank line after `</think>`


def test_a_constraint_may_spell_out_a_thought():
    gen = saying("<think>", "hm", "</think>", "no").llm().generate("x", regex="<think>hm</think>no")
    assert (gen.thinking, gen.answer) == ("hm", "no")


@pytest.mark.parametrize("thinks", [True, False])
def test_where_the_template_only_mentions_the_tags_the_model_is_asked(thinks):
    vocabulary = ByteVocabulary(
        [b"<think>\n", b"Hm\n</think>\n<answer>\nOslo\n</answer>"], "{# </think></answer> #}" + CHAT
    )

    def logits(history, _):
        return (
            30
            * np.eye(END + 3)[END + 2 if history[-1] == END + 1 else END + 1 if history[-1] == 93 and thinks else END]
        )

    llm = ScriptedEngine(vocabulary, logits).llm()
    if thinks:
        assert (llm.generate("x", stop="\n").thinking, llm.last.answer) == ("Hm", "Oslo")
        assert llm.generate("x", choices=["a", "b"]).prompt == "[user]x[assistant]<think>\n\n</think>\n\n<answer>"
        assert llm.generate("x", think=True).answer == "Oslo"
    else:
        assert llm.generate("x", choices=["a", "b"]).prompt == "[user]x[assistant]"
        with pytest.raises(NbkitError, match="no switch"):
            llm.generate("x", think=True)
        with pytest.raises(NbkitError, match="no place for the last message's thought"):
            llm.generate([{"role": "user", "content": "x"}, {"role": "assistant", "reasoning_content": "So"}])


def test_a_call_after_a_thought_is_named_as_one():
    gen = saying(*HARMONY[:-1], "commentary to=functions.f", "<|message|>", "{}").llm().generate("x")
    assert not gen.answered
    assert "wrote to a tool" in gen.notes[-1]
