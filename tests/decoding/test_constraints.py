"""Choices, patterns, schemas and grammars, checked with jsonschema, re and transformers."""

import json
import pickle
import random
import re
import tarfile

import jsonschema
import pydantic
import pytest
import torch

import nbkit
from nbkit import Generation, GenerationConfig, NbkitError
from nbkit.decoding.grammars import compiled
from nbkit.engines.llamacpp import convert
from tests.support import reference as expected
from tests.support.http_stand_ins import Scripted, chunk
from tests.support.reference import SMOL
from tests.support.scripted import saying


class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=12)
    coastal: bool


@pytest.fixture(scope="module")
def llm():
    with nbkit.load(SMOL, backend="llama_cpp", quant="f32", n_ctx=512) as model:
        yield model


@pytest.fixture(scope="module", params=["transformers", "llama_cpp", "mlx", "onnx"])
def babbler(request, tiny_folder):
    """Random weights, so only the constraint can make its answers valid."""
    with nbkit.load(tiny_folder, backend=request.param, quant="fp32") as model:
        yield model


def random_schema(rng, depth=0):
    leaves = [
        {"type": "string", "maxLength": 5},
        {"type": "integer", "minimum": -3, "maximum": rng.randint(0, 999)},
        {"type": "boolean"},
        {"enum": ["é 🦊", "</s>", None, 2.5]},
        {"type": "string", "pattern": "^[a-c]{2}-[0-9]$"},
    ]
    kind = rng.randrange(4) if depth < 2 else 3
    if kind == 0:
        return {"type": "array", "items": random_schema(rng, depth + 1), "minItems": 1, "maxItems": 3}
    if kind == 1:
        return {"anyOf": [random_schema(rng, depth + 1) for _ in range(2)]}
    if kind == 2 or depth == 0:
        properties = {name: random_schema(rng, depth + 1) for name in rng.sample(["one", "two", "a b", "狐"], 2)}
        return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    return rng.choice(leaves)


def random_pattern(rng):
    atoms = ["[a-f]", "[0-9]", "(one|two)", " the", "é", "🦊", r"\.", "[^a-z\n]"]
    return "".join(rng.choice(atoms) + rng.choice(["", "?", "{2}", "{1,3}"]) for _ in range(3)) + "!"


@pytest.mark.parametrize("seed", range(8))
def test_every_finished_answer_validates(babbler, seed):
    schema, pattern = random_schema(random.Random(seed)), random_pattern(random.Random(seed))
    answer = babbler.generate("one", schema=schema, seed=seed, max_tokens=400, temperature=1.5)
    assert not answer.incomplete
    jsonschema.validate(json.loads(answer.text), schema)
    assert answer.value == json.loads(answer.text)
    assert re.fullmatch(pattern, babbler.generate("one", regex=pattern, seed=seed, temperature=1.5).text)


def test_choices_are_scored_whole_with_the_end_token(llm, reference, tokenizer):
    choices, question = ["New", "New York", "Paris"], "Name the largest city in the USA. " + "Think well. " * 25
    answer = llm.generate(question, choices=choices, temperature=0)
    totals = []
    for choice in choices:
        ids = [*tokenizer.encode(choice), tokenizer.eos_token_id]
        totals.append(sum(expected.logprobs(reference, answer.prompt_ids + ids)[-len(ids) :]))
    wanted = dict(zip(choices, torch.tensor(totals).log_softmax(0).tolist(), strict=True))
    assert {c: torch.tensor(p).log().item() for c, p in answer.choice_probs.items()} == pytest.approx(wanted, abs=0.02)
    assert (answer.text, answer.stop_reason) == (max(wanted, key=wanted.get), "eos")
    assert answer.choice_probs["New York"] > answer.choice_probs["New"]
    assert f"{answer.choice_probs['Paris']:.1%}" in answer.heatmap().html


def test_choices_work_on_every_engine_and_leave_its_cache_right(babbler):
    before = babbler.generate("one " * 70, seed=0, max_tokens=4)
    answers = [babbler.generate("one " * 70, choices=["sun", "sun set", "🦊"], seed=seed) for seed in range(3)]
    assert all(each.text in each.choice_probs and each.choice_probs == answers[0].choice_probs for each in answers)
    assert babbler.generate("one " * 70, seed=0, max_tokens=4).tokens[-1].logprob == before.tokens[-1].logprob


def test_a_pydantic_class_is_parsed_marked_and_saved(llm, tmp_path):
    answer = llm.generate("Describe Lisbon as JSON.", schema=City, temperature=0)
    assert isinstance(answer.value, City)
    assert "\n" not in answer.text
    assert "coastal" in "".join(token.text for token in answer.tokens if token.forced)
    assert not next(token for token in answer.tokens if token.text.strip() in ("true", "false")).forced
    assert "> forced <" in answer.heatmap().html
    assert pickle.loads(pickle.dumps(answer)).value == answer.value
    answer.save(tmp_path / "g.json")
    loaded = Generation.load(tmp_path / "g.json")
    assert (loaded, loaded.value) == (answer, answer.value.model_dump())


def test_an_answer_that_is_cut_off_says_so_and_one_that_just_fits_does_not(llm):
    cut = llm.generate("Describe Lisbon.", schema=City, max_tokens=3)
    assert (cut.incomplete, cut.value, "incomplete" in cut.heatmap().text) == (True, None, True)
    assert not llm.generate("Pick a digit.", regex="[0-9]", max_tokens=1).incomplete


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text", "answer"),
    [
        ("grammar", '# é\nroot ::= x x\nx ::= "é"\n', "éé"),
        ("grammar", 'start: X X\nX: "é"\n', "éé"),
        ("schema", '{\n"const": "é"}', '"é"'),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, name, text, answer):
    (tmp_path / "my file").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert saying().llm().generate("x", **{name: str(tmp_path / "my file")}).text == answer


def test_llama_cpps_example_grammars_load(tmp_path):
    with tarfile.open(convert._download("0.3.38", tmp_path)) as tar:
        texts = [tar.extractfile(m).read().decode() for m in tar if re.search(r"llama.cpp/grammars/.*gbnf$", m.name)]
    assert len(texts) == 8
    for text in texts:
        assert "start" in compiled(GenerationConfig(grammar=text))


def test_a_gbnf_rule_may_be_called_start_and_a_large_flat_schema_passes():
    llm = saying().llm()
    assert llm.generate("x", grammar='start ::= "start"\nroot ::= start "b"').text == "startb"
    names = [f"field {number}" for number in range(150)]
    schema = {"properties": {name: {"const": 1} for name in names}, "required": names, "type": "object"}
    assert llm.generate("x", schema=schema, max_tokens=4000).value == dict.fromkeys(names, 1)


def chained(length):
    links = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": {**links, f"d{length}": {"type": "null"}}}


def nested(depth):
    schema = {"type": "null"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"schema": {"properties": {"tags": {"type": "array", "uniqueItems": True}}}},
            "#/properties/tags.*uniqueItems",
        ),
        ({"schema": '{"type": \n}'}, "line 2, column 1"),
        ({"schema": nested(1000)}, "limit is 64"),
        ({"schema": chained(3000)}, "references that nest too deeply"),
        ({"grammar": "root ::= root"}, "No answer of this model"),
        ({"schema": 7}, "schema must be"),
        ({"regex": "ab(c"}, r"(?s)ab\(c.*\^"),
        ({"regex": "(" * 9999}, "limit is 200"),
        ({"grammar": 'root ::= "a"\nb ::= ]'}, "line 2"),
        ({"grammar": "start: nothing"}, "nothing"),
        ({"grammar": "missing.gbnf"}, "Cannot read the grammar"),
        ({"choices": "yes"}, "choices must be"),
        ({"choices": ["a", "a"]}, "different"),
        ({"choices": ["a", "b"], "regex": "a"}, "only one"),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_a_bad_constraint_is_refused_before_generating_with_its_place(options, message):
    engine = saying()
    with pytest.raises(NbkitError, match=message):
        engine.llm().generate("x", **options)
    assert engine.calls == []


def test_a_server_that_ignores_a_schema_is_caught():
    with Scripted([chunk("Sure!", "stop")]).serving() as url, pytest.raises(NbkitError, match="did not keep to"):
        nbkit.load(url).generate("hi", schema=City)
