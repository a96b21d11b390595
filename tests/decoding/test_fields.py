"""`Generation.fields`, against its definition: on real models by transformers, and on scripted ones by hand."""

import enum
import json
import math
import pickle
from typing import Literal

import numpy as np
import pandas as pd
import pydantic
import pytest
import transformers

import nbkit
from nbkit import Generation
from nbkit.results.generation import fields_of
from tests.support import tiny
from tests.support.fields import BOOLEAN, check, record, shares
from tests.support.http_stand_ins import Scripted, chunk
from tests.support.reference import SMOL
from tests.support.scripted import CHAT, END, ByteVocabulary, ScriptedEngine, gated

KINDS = ["cat", "dog", "guinea pig", "New", "New York", "café", "狐"]
WORDS = ["sun", "sunset", "the bee", "é", None]
AB = {"enum": ["ab", "ba", "bb"]}
AB_SHARES = {"ab": 0.4, "ba": 0.4, "bb": 0.2}


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


class Pet(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=8)
    kind: Literal[tuple(KINDS)]
    tame: bool
    size: Size | None


class Home(pydantic.BaseModel):
    pets: list[Pet] = pydantic.Field(min_length=1, max_length=1)


def unigram(**options):
    """Whatever came before, these bytes have these probabilities."""
    row = np.full(257, math.log(1e-6))
    for character, share in {"a": 0.2, "b": 0.1, "t": 0.1, "f": 0.1, "1": 0.2, "0": 0.1, '"': 0.1, "}": 0.1}.items():
        row[ord(character)] = math.log(share)
    return ScriptedEngine(ByteVocabulary(), lambda *_: row, **options)


def saying(text, **options):
    """Sure of this text after a prompt of one token."""

    def logits(history, _):
        row = np.zeros(257)
        row[[*text.encode(), END][min(len(history) - 1, len(text.encode()))]] = 30
        return row

    return ScriptedEngine(ByteVocabulary(), logits, **options)


def probabilities(answer):
    return answer.fields["probability"].to_dict()


@pytest.mark.parametrize("backend", ["transformers", "llama_cpp"])
def test_a_classes_fields_meet_their_definition(backend, reference, tokenizer):
    with nbkit.load(SMOL, backend=backend, quant="fp32", n_ctx=512) as llm:
        answer = llm.generate("Describe a pet, as JSON.", schema=Home, temperature=0)
    assert answer.fields.index.tolist() == [f"pets[0].{name}" for name in Pet.model_fields]
    assert answer.fields["value"].tolist() == [*json.loads(answer.text)["pets"][0].values()]
    for key, options in {"kind": KINDS, "tame": [True, False], "size": ["small", "large", None]}.items():
        check(answer, f"pets[0].{key}", shares(reference, tokenizer, answer, key, options))


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        *(("llama", backend) for backend in ("transformers", "llama_cpp", "mlx", "onnx")),
        *((family, "transformers") for family in ("sliding_window", "hybrid")),
    ],
)
def test_every_engine_and_cache_gives_the_same_shares_alone_and_in_a_batch(family, backend, tiny_folder, tmp_path):
    folder = tiny_folder if family == "llama" else tiny.saved_model(family, tmp_path)
    model, tokenizer = (
        auto.from_pretrained(folder) for auto in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    fields = {"one": WORDS, "two": ["see", "fee", "bee"], "a": [True, False]}
    options = {"schema": record(**{key: {"enum": each} for key, each in fields.items()}), "seed": 0}
    with nbkit.load(folder, backend=backend, quant="fp32") as llm:
        answers = [llm.generate("one", **options), *llm.generate_batch(["two", "the sun", "a bee"], **options)]
    for answer in answers:
        for key, each in fields.items():
            check(answer, key, shares(model, tokenizer, answer, key, each))


def test_a_variant_scores_its_options_under_its_own_changes(tiny_folder, tiny_tokenizer):
    model, options = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder), ["see", "fee", "bee"]
    model.model.layers[0].self_attn.o_proj.weight.data[:, :32] = 0
    with nbkit.load(tiny_folder, backend="transformers") as llm:
        answer = llm.without_heads([(0, 0)]).generate("one", schema=record(a={"enum": options}), seed=0)
    check(answer, "a", shares(model, tiny_tokenizer, answer, "a", options))


def test_options_are_scored_whole_and_other_values_among_what_was_allowed():
    schema = record(e=AB, n={"enum": [1, 10]}, s={"type": "string", "pattern": "^[ab]{2}$"}, c={"const": "z"})
    answer = unigram().llm().generate("x", schema=schema, temperature=0)
    assert answer.value == {"e": "ab", "n": 10, "s": "aa", "c": "z"}
    assert probabilities(answer) == pytest.approx({"e": 0.4, "n": 0.1 / 1.1, "s": 4 / 9, "c": 1}, abs=1e-3)
    assert dict(answer.fields.loc["e", "options"]) == pytest.approx(AB_SHARES)
    root = unigram().llm().generate("x", schema={"enum": [1, 10]}, temperature=0)
    assert probabilities(root) == pytest.approx({"": 0.1 / 1.1}, abs=1e-3)


def test_null_is_scored_with_the_bracket_that_a_string_has_in_its_last_token():
    vocabulary = ByteVocabulary([b'"}'])
    vocabulary.encode = lambda text, **_: [byte or END + 1 for byte in text.replace('"}', "\0").encode()]
    llm = ScriptedEngine(vocabulary, lambda *_: np.zeros(258)).llm()
    answer = llm.generate("x", schema=record(a={"enum": ["ab", None]}) | {"additionalProperties": False}, temperature=0)
    assert probabilities(answer) == pytest.approx({"a": 258 / 259}, abs=0.005)  # four even tokens against five


def test_a_member_of_any_type_has_a_probability_for_a_table():
    digits = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 1}, "minItems": 2, "maxItems": 2}
    answer = unigram().llm().generate("x", schema=record(**{"a.b": AB, "d": digits}), temperature=0)
    assert fields_of(answer).top_level() == pytest.approx({"a.b": 0.4, "d": 4 / 9}, abs=1e-3)
    assert probabilities(answer) == pytest.approx({'["a.b"]': 0.4, "d[0]": 2 / 3, "d[1]": 2 / 3}, abs=1e-3)
    assert unigram().llm().generate("x", max_tokens=1).fields is None


def test_a_sure_answer_costs_no_more_passes():
    engine = saying(text := '{"a": "ba", "b": false}')
    answer = engine.llm().generate("x", schema=record(a=AB, b=BOOLEAN))
    assert (probabilities(answer), len(engine.calls)) == (pytest.approx({"a": 1, "b": 1}), len(text) + 1)


def test_the_prompt_is_not_read_again():
    engine = unigram()
    engine.llm().generate("x" * 500, schema=record(a=AB, b=AB), temperature=0)
    assert sum(feed.tokens.count(ord("x")) for feeds in engine.calls for feed in feeds) == 500


def test_a_cache_that_cannot_be_cut_back_is_read_again_only_within_the_limit():
    engine = unigram()
    engine.rewind = lambda sequence, keep, rewind=engine.rewind: rewind(sequence, 0)
    short, long = (engine.llm().generate("x" * n, schema=record(a=AB), temperature=0) for n in (100, 10_000))
    assert probabilities(short) == pytest.approx({"a": 0.4})
    assert (long.value, math.isnan(probabilities(long)["a"])) == ({"a": "ab"}, True)
    assert sum(len(feed.tokens) for feeds in engine.calls for feed in feeds) < 11_000


@pytest.mark.parametrize("count", [900, 1001])
def test_past_a_limit_a_field_has_no_number_and_the_others_have(count):
    engine = ScriptedEngine(ByteVocabulary(), lambda *_: np.zeros(257))
    schema = record(few={"enum": ["a", "b"]}, many={"enum": [f"{n:04}" for n in range(count)]})
    answer = engine.llm().generate("x", schema=schema, seed=0)
    assert probabilities(answer) == pytest.approx({"few": 0.5, "many": math.nan}, nan_ok=True)
    assert "limits are 1,000 options and 256" in answer.fields.loc["many", "note"]
    assert len(engine.calls) < 320


@pytest.mark.parametrize("options", [{"max_tokens": 17}, {"stop": ', "n"'}])
def test_an_answer_that_ends_early_has_its_whole_values(options):
    answer = unigram().llm().generate("x", schema=record(e=AB, n={"type": "integer"}), temperature=0, **options)
    assert (answer.stop_reason, answer.value) == ("stop_sequence" if "stop" in options else "length", None)
    assert probabilities(answer) == pytest.approx({"e": 0.4})


def test_a_thought_has_no_fields_though_it_holds_json():
    thought, row = b'{"e": "bb"}</think>', unigram().logits()

    def logits(history, _):
        said = len(bytes(history).rpartition(b"<think>\n")[2])
        return np.eye(257)[thought[said]] * 30 if said < len(thought) else row

    llm = ScriptedEngine(ByteVocabulary(chat_template=CHAT + "{{ '<think>\n' }}"), logits).llm()
    answer = llm.generate("x", schema=record(e=AB), temperature=0, think=True)
    assert (answer.thinking, answer.fields["value"].tolist()) == ('{"e": "bb"}', ["ab"])
    assert probabilities(answer) == pytest.approx({"e": 0.4})
    assert llm.generate("x", schema=record(e=AB), max_tokens=5, think=True).fields.empty


@pytest.mark.parametrize("options", [{"n_sequences": 3}, {"n_sequences": 3, "pool": 150, "n_ctx": 150}, {"chunk": 16}])
def test_batching_preempting_and_drafting_change_no_share(options):
    def engine(**options):
        return ScriptedEngine(ByteVocabulary(), lambda ids, _: np.random.default_rng(ids).normal(size=257), **options)

    asked = {"schema": {"type": "array", "items": record(e=AB), "minItems": 9}, "temperature": 0, "max_tokens": 68}
    gate, llm = gated(busy := engine(**options)), busy.llm()
    running = [llm.submit(prompt, draft=True, **asked) for prompt in "xyz"]
    gate.set()
    for prompt, each in zip("xyz", running, strict=True):
        assert probabilities(each.result()) == pytest.approx(probabilities(engine().llm().generate(prompt, **asked)))


def test_a_failure_while_scoring_keeps_the_answer():
    engine = unigram()
    engine.rewind = lambda sequence, keep, rewind=engine.rewind: 1 / 0 if keep else rewind(sequence, 0)
    answer = engine.llm().generate("x", schema=record(e=AB), temperature=0)
    assert (answer.value, math.isnan(probabilities(answer)["e"])) == ({"e": "ab"}, True)
    assert "could not be scored" in answer.notes[-1]


def test_an_interrupt_while_scoring_keeps_the_answer():
    engine, running = unigram(), []
    gate = gated(engine)
    engine.rewind = lambda number, keep, rewind=engine.rewind: (keep and running[0].cancel()) or rewind(number, keep)
    llm = engine.llm()
    running.append(llm.submit("x", schema=record(e=AB), temperature=0))
    gate.set()
    answer = running[0].result()
    assert (answer.value["e"], "interrupted" in answer.notes[-1]) == ("ab", True)
    assert math.isnan(probabilities(answer)["e"])


def test_the_shares_outlive_the_model_and_follow_a_branch(tmp_path):
    llm = unigram().llm()
    answer = llm.generate(
        "x", schema=record(e=AB, f=AB, n={"type": "integer", "minimum": 0, "maximum": 1}), temperature=0
    )
    answer.save(tmp_path / "a.json")
    for copy in (Generation.load(tmp_path / "a.json"), pickle.loads(pickle.dumps(answer))):
        pd.testing.assert_frame_equal(copy.fields, answer.fields)
    at = answer.text.rindex("ab")
    assert probabilities(llm.branch(answer, at, "bb")) == pytest.approx({"e": 0.4, "f": 0.2, "n": 2 / 3})
    assert probabilities(llm.branch(answer, len(answer.text) - 2, "0"))["n"] == pytest.approx(1 / 3)
    other = ScriptedEngine(ByteVocabulary(), lambda *_: np.zeros(257), name="other").llm()
    assert probabilities(other.branch(answer, at + 1, "b")) == pytest.approx({"e": 0.4, "f": 1 / 3, "n": 0.5})


def test_an_older_file_has_no_number_that_it_did_not_store(tmp_path):
    answer = unigram().llm().generate("x", schema=record(e=AB, s={"pattern": "^[ab]$", "type": "string"}), seed=0)
    answer.save(path := tmp_path / "a.json")
    older = {key: value for key, value in json.loads(path.read_text()).items() if key != "option_shares"}
    path.write_text(json.dumps({**older, "version": 3}))
    fields = Generation.load(path).fields
    assert fields["probability"].tolist() == pytest.approx([math.nan, probabilities(answer)["s"]], nan_ok=True)
    assert "not scored" in fields.loc["e", "note"]


def test_a_server_that_only_lists_its_likeliest_tokens_settles_a_boolean_that_it_lists():
    def step(text, share=1.0, **others):
        top = [{"token": t, "logprob": math.log(p)} for t, p in {text: share, **others}.items()]
        return {**top[0], "top_logprobs": top}

    steps = [
        step('{"a":', 0.9),
        step(" true", 0.6, **{" false": 0.2}),
        step(', "b":'),
        step(" true", 0.6, **{" 1": 0.2}),
    ]
    steps += [step(', "c": '), step("1", 0.5), step("}")]
    reply = chunk("".join(each["token"] for each in steps), "stop")
    reply["choices"][0]["logprobs"] = {"content": steps}
    with Scripted([reply]).serving() as url:
        schema = record(a=BOOLEAN, b=BOOLEAN, c={"type": "integer"})
        fields = nbkit.load(url).generate("hi", schema=schema, temperature=1, top_p=1).fields
    assert fields["probability"].tolist() == pytest.approx([0.75, math.nan, math.nan], nan_ok=True)
    assert ["server" in note for note in fields["note"]] == [False, True, True]


def test_llama_server_scores_the_options(llama_server, reference, tokenizer):
    fields = {"kind": KINDS, "tame": [True, False]}
    with nbkit.load(llama_server) as llm:
        schema = record(kind={"enum": KINDS}, tame=BOOLEAN, age={"type": "integer", "minimum": 0, "maximum": 9})
        answer = llm.generate("Describe a pet, as JSON.", schema=schema, temperature=0)
    for key, options in fields.items():
        check(answer, key, shares(reference, tokenizer, answer, key, options), 0.01)
    assert (answer.stop_reason, math.isnan(probabilities(answer)["age"])) == ("eos", True)
