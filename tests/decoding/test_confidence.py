"""What `confidence` means under a constraint, how choices are scored and picked, and the tokens that are allowed."""

import json
import math
import pickle
import re
import sys

import numpy as np
import pytest
import torch
import transformers

import nbkit
from nbkit import Generation, GenerationConfig, NbkitError, SamplerConfig
from nbkit.simit import SIMITConfig
from tests.support import reference as expected
from tests.support.http_stand_ins import Scripted, chunk
from tests.support.reference import SMOL
from tests.support.scripted import CHAT, END, ByteVocabulary, ScriptedEngine, saying

GPT2 = "openai-community/gpt2"


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties]}


def fixed(shares, template=None, **options):
    """A model that gives these characters these probabilities, whatever came before. `$` is its end token."""
    row = np.full(257, -40.0)
    for character, share in shares.items():
        row[END if character == "$" else ord(character)] = math.log(share)
    return ScriptedEngine(ByteVocabulary(chat_template=template), lambda *_: row, **options).llm()


@pytest.fixture(scope="module")
def smol():
    with nbkit.load(SMOL, backend="transformers", dtype="float32", n_ctx=512) as model:
        yield model


def test_the_confidence_under_choices_is_the_chosen_ones_probability(tmp_path):
    llm = fixed({"a": 0.03, "b": 0.01, "c": 0.95, "$": 0.01}, CHAT)
    answer = llm.generate("x", choices=["b", "a"])
    assert (answer.text, answer.confidence) == ("a", pytest.approx(0.75))
    assert llm.branch(answer, 0, "b").confidence == pytest.approx(0.25)
    answer.save(tmp_path / "a.json")
    assert Generation.load(tmp_path / "a.json").confidence == answer.confidence


def test_a_choice_that_is_cut_off_has_no_confidence_though_it_reads_as_another():
    cut = fixed({"a": 0.9, "b": 0.0999, "$": 0.0001}).generate("x", choices=["aa", "a", "b"], max_tokens=1)
    assert (cut.text, cut.incomplete, cut.confidence) == ("a", True, None)


def test_only_what_the_model_chose_counts_among_what_it_was_allowed(tmp_path):
    llm = fixed({"t": 0.04, "f": 0.01, "a": 0.03, "b": 0.01, "z": 0.9, "$": 0.01})
    answer = llm.generate("x", schema=record(ok={"type": "boolean"}, kind={"enum": ["a", "b"]}), temperature=0)
    assert answer.confidence == pytest.approx(math.sqrt(0.8 * 0.75))
    assert [token.text for token in answer.tokens if not token.forced] == ["t", "a"]
    assert math.exp(sum(token.constrained_logprob for token in answer.tokens)) == pytest.approx(0.8 * 0.75)
    answer.save(tmp_path / "a.json")
    copies = Generation.load(tmp_path / "a.json"), pickle.loads(pickle.dumps(answer)), llm.branch(answer, 9, "u")
    assert [copy.confidence for copy in copies] == [answer.confidence] * 3
    hot = llm.generate("x", grammar='root ::= "<" ("t" | "f") ">"', temperature=5, seed=0)
    assert hot.confidence == pytest.approx({"<t>": 0.8, "<f>": 0.2}[hot.text])
    assert llm.generate("x", regex="only this").confidence is None


def test_ending_where_it_could_go_on_is_a_choice():
    answer = fixed({"b": 0.1, "z": 0.6, "$": 0.3}).generate("x", regex="ab?", temperature=0)
    assert (answer.text, answer.confidence) == ("a", pytest.approx(0.75))


def test_a_server_gives_no_other_figure_under_that_name():
    reply = chunk("true", "stop")
    reply["choices"][0]["logprobs"] = {"content": [{"token": "true", "logprob": -2.0, "top_logprobs": []}]}
    with Scripted([reply]).serving() as url:
        answer = nbkit.load(url).generate("hi", schema={"type": "boolean"}, temperature=1, top_p=1)
    assert (answer.value, answer.tokens[0].logprob, answer.confidence) == (True, -2.0, None)


def test_a_boolean_is_a_choice_between_its_two_natural_tokens(smol, reference, tokenizer):
    answer = smol.generate("Is 7 even? JSON.", schema=record(ok={"type": "boolean"}), temperature=0)
    (chosen,) = [token for token in answer.tokens if not token.forced]
    before = answer.prompt_ids + tokenizer.encode('{"ok":')
    both = [expected.logprobs(reference, before + tokenizer.encode(word))[-1] for word in (" true", " false")]
    assert chosen.text == (" true" if both[0] > both[1] else " false")
    assert answer.confidence == pytest.approx(torch.tensor(both).softmax(0).max().item(), abs=1e-3)


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_a_closed_answer_is_in_the_tokenizers_own_split_whatever_the_model_prefers(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = [tokenizer.decode([token]) for token in range(len(tokenizer))]
    vocabulary = ByteVocabulary()
    vocabulary.pieces, vocabulary.size = [b"" if "\ufffd" in text else text.encode() for text in texts], len(texts)
    vocabulary.encode = lambda text, add_special=False: tokenizer.encode(text)
    vocabulary.end_ids = frozenset([tokenizer.eos_token_id])
    llm = ScriptedEngine(vocabulary, lambda *_: np.zeros(len(texts))).llm()
    moods = ["Positive", "Negative", "Neutral", "sun", "sunset", "New York", "New Zealand"]
    schema = record(ok={"type": "boolean"}, mood={"enum": moods}, more={"enum": [None, True, "n/a"]})
    seen = set()
    for seed in range(40):
        constraint = {"schema": schema} if seed % 4 else {"regex": f"It is ({'|'.join(moods)})( indeed)?"}
        answer = llm.generate("x", **constraint, seed=seed, top_k=0, top_p=1, top_logprobs=0)
        assert [token.id for token in answer.tokens] == tokenizer.encode(answer.text)
        seen |= set(re.findall("|".join(rf"{mood}\b" for mood in moods), answer.text))
    assert seen == set(moods)


def test_no_text_is_lost_by_keeping_to_the_tokenizers_split(tiny_folder):
    words = ["sun", "sunset", "suns", "set", "se", "see", "é", "🦊", "</s>", "the sun", "three"]
    with nbkit.load(tiny_folder, backend="transformers") as llm:
        options = {"regex": "|".join(words), "temperature": 1000, "top_k": 0, "top_p": 1}
        assert {llm.generate("one", **options, seed=seed).text for seed in range(150)} == set(words)


def test_a_lark_grammar_may_name_a_special_token():
    vocabulary = ByteVocabulary([b"<call>", b"ac"])
    vocabulary.special_ids = lambda: frozenset([END, END + 1])
    llm = ScriptedEngine(vocabulary, lambda *_: np.zeros(vocabulary.size)).llm()
    answer = llm.generate("x", grammar='start: <call> ("a" | "ac") <call> "c"', temperature=0)
    assert (answer.text, answer.incomplete) == ("<call>ac<call>c", False)


def test_a_choice_that_spells_a_control_token_stays_text(smol, tokenizer):
    answer = smol.generate("Say it.", choices=["<|im_start|>", "<|im_end|>"])
    assert answer.text in answer.choice_probs
    assert not {token.id for token in answer.tokens} & set(tokenizer.all_special_ids)


def test_llguidance_runs_no_python_on_the_callers_thread():
    """It would swallow an interrupt that landed there."""
    llm, inside, called = saying().llm(), [], []

    def watch(frame, event, function):
        if event == "call" and (inside or "llguidance" in frame.f_code.co_filename):
            called.append(frame.f_code.co_name)
        elif event == "c_call" and "LLMatcher" in function.__qualname__:
            inside.append(function)
        elif event in ("c_return", "c_exception"):
            inside.clear()

    saying().llm().generate("x", regex="imports")
    sys.setprofile(watch)
    try:
        for constraint in ({"schema": record(a={"const": 1})}, {"regex": "abc"}, {"grammar": 'start: "abc"'}):
            llm.generate("x", **constraint)
    finally:
        sys.setprofile(None)
    assert called == []


def test_gpt2_scores_choices_as_continuations():
    tokenizer, choices = transformers.AutoTokenizer.from_pretrained(GPT2), [" box", " door"]
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    both = [expected.logprobs(model, tokenizer.encode("She opened the" + choice))[-1] for choice in choices]
    with nbkit.load(GPT2, backend="transformers", dtype="float32") as llm:
        answer = llm.generate("She opened the", choices=choices)
    assert (answer.text, answer.incomplete, answer.end_token) == (" door", False, None)
    assert answer.confidence == pytest.approx(torch.tensor(both).softmax(0)[1].item(), abs=1e-3)
    assert round(answer.confidence, 2) == 0.88


ASKED = {"role": "user", "content": "x"}
CONTINUED = {"a": 0.25, "aa": 0.15, "aab": 0.1, "b": 0.4}  # a has 0.5, and aa 0.25, before the longer take theirs
WHOLE = {"a": 0.5, "aa": 0.25, "aab": 0.1, "b": 0.4}


@pytest.mark.parametrize(
    ("template", "prompt", "options", "shares"),
    [
        (None, "x", {}, CONTINUED),
        (CHAT, "x", {"raw": True}, CONTINUED),
        (CHAT, [120], {}, CONTINUED),
        (CHAT, [ASKED, {"role": "assistant", "content": "It is "}], {}, CONTINUED),
        (CHAT, [ASKED, {"role": "assistant", "content": ""}], {}, WHOLE),
        (CHAT, "x", {}, WHOLE),
    ],
)
def test_a_shorter_continuation_gets_what_the_longer_leave(template, prompt, options, shares):
    llm = fixed({"a": 0.5, "b": 0.4, "$": 0.1}, template)
    answer = llm.generate(prompt, choices=["aab", "b", "a", "aa"], **options)
    wanted = pytest.approx({choice: share / sum(shares.values()) for choice, share in shares.items()}, abs=1e-5)
    assert answer.choice_probs == wanted
    assert answer.text == max(shares, key=shares.get)
    assert llm.branch(answer, 0, "a").choice_probs == wanted


def test_the_likeliest_choice_is_given_unless_a_temperature_is_passed():
    llm, asked = fixed({"a": 0.5, "b": 0.4, "$": 0.1}, CHAT), {"choices": ["b", "a"]}
    free, copied = llm.generate("x", max_tokens=1), pickle.loads(pickle.dumps(GenerationConfig(**asked)))

    def said(ask):
        return {ask(seed).text for seed in range(20)}

    assert said(lambda seed: llm.generate("x", **asked, seed=seed)) == {"a"}
    assert said(lambda seed: llm.stream("x", **asked, seed=seed).result()) == {"a"}
    assert said(lambda seed: llm.submit("x", config=copied, seed=seed).result()) == {"a"}
    assert said(lambda seed: llm.generate_batch(["x"], **asked, config=SamplerConfig(top_k=5, seed=seed))[0]) == {"a"}
    assert said(lambda seed: llm.branch(free, 0, "a", choices=["ab", "aa"], max_tokens=9, seed=seed)) == {"aa"}
    assert said(lambda seed: llm.generate("x", **asked, temperature=0.8, seed=seed)) == {"a", "b"}
    assert said(lambda seed: llm.generate("x", **asked, config=SamplerConfig(temperature=0.8, seed=seed))) == {"a", "b"}
    assert said(lambda seed: llm.generate("x", config=copied, choices=None, max_tokens=1, seed=seed)) >= {"a", "b"}


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        (["yes,no"], "only 'yes,no'.*two or more"),
        (["a", "b" * 500], "Choice 2 has 500 tokens and the prompt 1, but the context holds 100"),
        (["a" * 200_000, "b"], "Choice 1 cannot be used.*200,000 characters"),
    ],
)
def test_bad_choices_are_refused_with_their_own_cause(choices, message):
    with pytest.raises(NbkitError, match=message):
        fixed({"a": 1}, n_ctx=100).generate("x", choices=choices)


@pytest.mark.parametrize("name", ["a.xml", "a.CSV", "a.txt", "a.png", "a.pkl", "a.json.gz"])
def test_json_is_not_saved_under_another_formats_name(name, tmp_path):
    (tmp_path / name).write_text("mine")
    for result in (saying("a").llm().generate("x"), SIMITConfig()):
        with pytest.raises(NbkitError, match=r"End the name in \.json"):
            result.save(tmp_path / name)
        result.save(tmp_path / "run 0.8")
        assert json.loads((tmp_path / "run 0.8").read_text())["version"]
    assert (tmp_path / name).read_text() == "mine"
