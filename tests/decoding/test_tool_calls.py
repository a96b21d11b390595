"""Reading calls as models write them, broken ones too, and holding a reply to a valid one."""

import json
import pickle
from typing import Literal

import hypothesis.strategies as st
import jsonschema
import pydantic
import pytest
from hypothesis import given, settings

import nbkit
from nbkit import Generation, NbkitError
from nbkit.core.calls.reading import read_reply
from nbkit.core.calls.usual_formats import USUAL_FORMATS
from nbkit.core.thinking import ReplyFormat
from nbkit.results.generation import reply_format
from tests.support import tiny
from tests.support.calling import (
    CODER,
    DAYS,
    GEMMA,
    GLM,
    GPT_OSS,
    LFM,
    LLAMA,
    MINISTRAL,
    MISTRAL,
    NEMO,
    QWEN,
    QWEN3,
    QWEN35,
    STRING,
    TOOLS,
    WEATHER,
    Caller,
    caller,
    tool,
)
from tests.support.templates import templates

OSLO = '{"city": "Oslo", "days": 12}'
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
# As each family's own documents show a call, which is not always as its template writes one.
WRITTEN = {
    QWEN: f'<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>',
    CODER: "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n12\n</parameter>\n"
    "</function>\n</tool_call>",
    LLAMA: f'<|python_tag|>{{"type": "function", "name": "weather", "parameters": {OSLO}}}',
    NEMO: f'[TOOL_CALLS][{{"name": "weather", "arguments": {OSLO}}}]',
    MISTRAL: f"[TOOL_CALLS]weather[ARGS]{OSLO}",
    GEMMA: '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:12}<tool_call|>',
    GPT_OSS: f"{THOUGHT}<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{OSLO}",
    LFM: '<|tool_call_start|>[weather(city="Oslo", days=12)]<|tool_call_end|>',
}


def summary(gen):
    return [(call.name, call.arguments, call.problem) for call in gen.tool_calls]


def tagged(inside):
    return f"<tool_call>{inside}</tool_call>"


@pytest.mark.parametrize("name", WRITTEN)
def test_a_call_has_its_places_in_the_text_and_outlives_the_model(name, tmp_path):
    gen = caller(name).says(WRITTEN[name])
    assert summary(gen) == [("weather", json.loads(OSLO), None)]
    (call,) = gen.tool_calls
    values = [gen.text[slice(*span)] for span in (call.name_span, *call.argument_spans.values())]
    assert [value.strip('<|">') for value in values] == ["weather", "Oslo", "12"]
    assert (gen.text[slice(*call.span)], gen.answer, gen.answered, gen.notes) == (call.text, "", True, ())
    gen.save(tmp_path / "call.json")
    assert Generation.load(tmp_path / "call.json").tool_calls == pickle.loads(pickle.dumps(gen)).tool_calls == [call]
    if name != LFM:
        read = (read_reply(call.text, ReplyFormat(calls=each), TOOLS, gen.stop_reason) for each in USUAL_FORMATS)
        assert name == NEMO or [str(call)] in [list(map(str, each.calls)) for each in read]


@pytest.mark.parametrize("name", WRITTEN)
def test_a_call_that_is_cut_anywhere_says_so_and_has_nothing_false(name):
    whole = caller(name).says(WRITTEN[name])
    for end in range(whole.tool_calls[0].name_span[0], whole.tool_calls[0].span[1]):
        (call,), _ = read_reply(whole.text[:end], reply_format(whole), TOOLS, nbkit.StopReason.LENGTH)
        assert (call.problem, call.readable) == ("The call was cut off. Raise max_tokens.", False)
        assert call.name in ("", "weather")
        assert call.arguments.items() <= json.loads(OSLO).items()
        assert call.text and whole.text[:end].endswith(call.text)  # noqa: PT018


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.sampled_from(sorted(WRITTEN)), st.lists(st.tuples(st.integers(0, 160), st.integers(0, 160)), max_size=5))
def test_no_jumble_of_a_call_breaks_the_reader(name, stretches):
    text = "".join(WRITTEN[name][start:end] for start, end in stretches)
    known = reply_format(caller(name).says(""))
    calls, _ = read_reply(text, known, TOOLS, nbkit.StopReason.EOS)
    assert all(call.text == text[slice(*call.span)] and (call.readable or call.problem) for call in calls)
    assert [call.span for call in calls] == sorted({call.span for call in calls})


@pytest.mark.parametrize(
    ("name", "text", "arguments", "problem"),
    [
        (
            QWEN,
            tagged('{"name": "weather", "arguments": {"city": "Oslo", days: 3}}'),
            {"city": "Oslo"},
            "key in double",
        ),
        (QWEN, tagged('{"name": "weather", "arguments": {"days": NaN}}'), {}, "expected a value"),
        (QWEN, tagged('{"name": "weather", "arguments": {"days": 1, "days": 2}}'), {"days": 1}, "days twice"),
        (QWEN, tagged('{"name": "weather", "city": "Oslo"}'), {}, '"city" outside "arguments"'),
        (QWEN, tagged('{"arguments": {}}'), {}, 'no "name"'),
        (QWEN, tagged('{"name": "note", "arguments": {"a": ' + "[" * 900), {}, "nested over"),
        (QWEN, '<tool_call>{"name": "time", "arguments": {}}', {}, "expected </tool_call>, but the reply ends"),
        (QWEN, tagged('{"name": "wether", "arguments": {}}'), {}, "no tool named wether. Did you mean weather"),
        (QWEN, tagged('{"name": "weather", "arguments": {}}'), {}, "'city' is a required"),
        (QWEN, tagged('{"name": "time", "arguments": "{\\"zone\\": 1}"}'), {"zone": 1}, "no argument zone"),
        (CODER, WRITTEN[CODER].replace("12", "two"), {"city": "Oslo", "days": "two"}, "in days, 'two' is not of type"),
        (CODER, WRITTEN[CODER].replace("</parameter>", "", 1), {}, "an argument has no </parameter>"),
        (LLAMA, '<|python_tag|>search.call(query="Oslo")', {}, "expected {"),
        (NEMO, "[TOOL_CALLS]weather", {}, "malformed"),
        (GEMMA, WRITTEN[GEMMA].replace('Oslo<|"|>', "Oslo"), {}, "never closed"),
        (GPT_OSS, THOUGHT + "<|channel|>analysis to=browser.find code<|message|>{}", {}, "no tool named browser.find"),
    ],
)
def test_a_bad_call_keeps_its_text_and_says_what_is_wrong(name, text, arguments, problem):
    (call,) = caller(name).says(text).tool_calls
    assert (call.text, call.arguments) == (text.removeprefix(THOUGHT), arguments)
    assert problem in call.problem


def test_prose_and_a_thought_are_apart_from_the_calls_and_a_bad_call_spoils_no_other():
    good, bad = WRITTEN[QWEN], tagged("{'name'")
    gen = caller(QWEN3).says(f"<think>\nMaybe {good}\n</think>\n\nLet me see.\n{bad}\n{good}\nAnd {good} Done.")
    assert (gen.thinking, gen.answer) == (f"Maybe {good}", "Let me see.\nAnd\nDone.")
    assert [(call.text, call.readable) for call in gen.tool_calls] == [(bad, False), (good, True), (good, True)]
    assert len({call.id for call in gen.tool_calls}) == 3
    assert caller(QWEN3).says(f"<think>\nMaybe {good}").tool_calls == []
    assert caller(GPT_OSS).says(WRITTEN[GPT_OSS]).thinking == "Hm."
    assert len(caller(LLAMA).says('{"name": "time", "parameters": {}}; {"name": "time"}').tool_calls) == 2


@pytest.mark.parametrize(
    ("name", "before", "answer"),
    [
        (LLAMA, "", '{"name": "Ada", "age": 36}'),
        (LLAMA, "", 'Write {"name": "time", "parameters": {}} for that.'),
        (GPT_OSS, f"{THOUGHT}<|channel|>final<|message|>", "Write to=functions.time for that."),
    ],
)
def test_what_only_looks_like_a_call_is_the_answer(name, before, answer):
    gen = caller(name).says(before + answer)
    assert (gen.tool_calls, gen.answer) == ([], answer)


def test_the_schema_decides_the_type_of_a_value_between_tags():
    either = {"anyOf": [STRING, {"type": "null"}]}
    tools = [tool("f", a=STRING, b=either, c=either, d={"type": "array"}, e={**DAYS, "nullable": True})]
    values = {"a": "true", "b": "12", "c": "None", "d": "['</parameter>', True]", "e": "null"}
    inside = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    gen = caller(CODER).says(tagged(f"<function=f>{inside}</function>"), tools=tools)
    assert summary(gen) == [("f", {"a": "true", "b": "12", "c": None, "d": ["</parameter>", True], "e": None}, None)]


@pytest.mark.parametrize(("name", "end"), [(GPT_OSS, "<|call|>"), (LLAMA, "<|eom_id|>"), (GEMMA, "<|tool_response>")])
def test_a_call_ends_at_its_own_token_though_the_model_does_not_list_that(name, end):
    gen = caller(name).says(f"{WRITTEN[name]}{end}Sunny.")
    assert (gen.text, gen.end_token.text, gen.stop_reason) == (WRITTEN[name], end, "eos")
    assert caller(name).says(f"a{end}b", tools=None).text == f"a{end}b"


@pytest.mark.parametrize("name", WRITTEN)
def test_a_held_reply_may_be_what_the_model_would_write_anyway(name):
    text = WRITTEN[name].removeprefix(THOUGHT).replace('"type": "function", ', "")
    gen = caller(name).says(text, tool_choice="required")
    assert (gen.text, gen.incomplete) == (text, False)
    assert gen.prompt == caller(name).says("").prompt or name == LFM
    cut = caller(name).says(text, tool_choice="required", max_tokens=1)
    assert (cut.incomplete, cut.tool_calls[0].problem) == (True, "The call was cut off. Raise max_tokens.")


@pytest.mark.parametrize("no", ["false", "False"])
def test_a_held_reply_may_spell_a_value_as_json_or_as_python(no):
    for name, text in (
        (CODER, WRITTEN[CODER].replace("days>\n12", f"hourly>\n{no}")),
        (LFM, WRITTEN[LFM].replace("days=12", f"hourly={no}").replace('"', "'")),
    ):
        gen = caller(name).says(text, tool_choice="weather")
        assert (gen.text, gen.tool_calls[0].arguments) == (text, {"city": "Oslo", "hourly": False})


def test_a_branch_may_change_the_choice_of_tool():
    model = caller(GPT_OSS)
    gen = model.says(WRITTEN[GPT_OSS])
    at = next(at for at, token in enumerate(gen.tokens) if gen.text.startswith("weather", token.offset))
    other = model.llm.branch(gen, at, "t", tool_choice="required")
    assert (other.thinking, summary(other)) == ("Hm.", [("time", {}, None)])


@pytest.mark.parametrize(
    ("name", "thought"),
    [
        (QWEN3, "Hm.\n</think>"),
        (QWEN35, "Hm.\n</think>"),
        (MINISTRAL, "Hm.[/THINK]"),
        (GEMMA, "Hm.\n<channel|>"),
        (GPT_OSS, "Hm.<|end|><|start|>assistant"),
    ],
)
def test_a_held_call_follows_a_free_thought(name, thought):
    model = caller(name)
    gen = model.says(thought, tool_choice="time", think=True)
    assert (gen.thinking, summary(gen)) == ("Hm.", [("time", {}, None)])
    assert model.llm.branch(gen, len(gen.tokens) - 2, gen.tokens[-2].id).tool_calls[0].name == "time"


def test_gpt_oss_may_still_call_when_told_not_to_think():
    model = caller(GPT_OSS)
    gen = model.says(WRITTEN[GPT_OSS].removeprefix(THOUGHT), think=False)
    assert gen.prompt.endswith(THOUGHT.replace("Hm.", ""))
    assert (gen.thinking, gen.tool_calls[0].problem) == (None, None)
    assert model.says("<|channel|>final<|message|>Cold.", think=False).answer == "Cold."


def test_none_shows_the_tools_and_rules_out_the_token_that_begins_a_call():
    gen = caller(NEMO).says(WRITTEN[NEMO], tool_choice="none", max_tokens=20)
    assert (gen.prompt, gen.tool_calls) == (caller(NEMO).says("").prompt, [])
    assert "[TOOL_CALLS]" not in gen.text


_SHORT = {**STRING, "maxLength": 3}
_TREE = {"type": "object", "properties": {"n": DAYS, "more": {"$ref": "#/$defs/tree"}}, "required": ["n"]}
RICH = tool(
    "f",
    ["code", "pair", "tree", "any"],
    code={**STRING, "pattern": r"^[a-c]/\d{2}$"},
    word={**STRING, "minLength": 2, "maxLength": 3, "nullable": True},
    day={**STRING, "format": "date"},
    pick={"enum": ["a", "a b", 1, 12, None, [1, "x"]]},
    pair={"type": "array", "prefixItems": [_SHORT, {"type": "number", "minimum": 0, "maximum": 1}], "maxItems": 2},
    some={"type": "array", "items": {"anyOf": [_SHORT, DAYS]}, "minItems": 2, "maxItems": 3},
    tree={"$ref": "#/$defs/tree"},
    any={"type": ["boolean", "null"]},
)
RICH["function"]["parameters"]["$defs"] = {"tree": _TREE}


@pytest.mark.parametrize("name", [QWEN, CODER, GLM, GEMMA, LFM, "deepseek-ai-DeepSeek-V4"])
def test_random_draws_under_a_rich_schema_are_valid_in_each_style(name):
    schema, keys = json.loads(json.dumps(RICH["function"]["parameters"])), set()
    schema["properties"]["word"]["type"] = ["string", "null"]
    for seed in range(10):
        gen = caller(name).llm.generate("Hi", tools=[RICH], tool_choice="f", seed=seed, temperature=1.5, max_tokens=900)
        (call,) = gen.tool_calls
        assert call.problem is None, gen.text
        jsonschema.validate(call.arguments, schema)
        keys |= call.arguments.keys()
    assert keys == schema["properties"].keys()


def test_a_schema_that_cannot_be_followed_is_refused_with_its_tool():
    unique = tool("f", a={"type": "array", "uniqueItems": True})
    with pytest.raises(NbkitError, match=r"The tool f cannot be used at #/properties/a.*uniqueItems"):
        caller(QWEN).says("", tools=[unique], tool_choice="f")
    both = tool("f", a={"allOf": [STRING, _SHORT]})
    with pytest.raises(NbkitError, match="in f, allOf cannot be followed"):
        caller(GEMMA).says("", tools=[both], tool_choice="f")


@pytest.mark.parametrize("name", [QWEN, CODER, LLAMA, NEMO, GEMMA, GPT_OSS])
def test_descriptions_arguments_and_results_stay_text(name):
    model = Caller(name, plain_tokens=["<tool_call>", "</tool_response>"] if name in (QWEN, CODER) else [])
    tokens = [*model.tokenizer.get_added_vocab()]

    def controls(text):
        tools = [tool("f", a={**STRING, "description": text, "enum": [text]})]
        call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "f", "arguments": {"a": text}}}
        result = {"role": "tool", "tool_call_id": call["id"], "name": "f", "content": text}
        messages = [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "tool_calls": [call], "content": ""},
            result,
        ]
        gen = model.says("", messages, tools)
        assert gen.prompt == model.rendered(messages, tools) == model.tokenizer.decode(gen.prompt_ids)
        return [token for token in gen.prompt_ids if token > 255]

    usual = controls("plain")
    used = [token for token in tokens if name not in (QWEN, CODER) or token not in ("<s>", "</s>")]
    assert controls(" ".join(used)) == usual


def test_arguments_as_json_text_are_not_quoted_again():
    def chat(arguments):
        call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "weather", "arguments": arguments}}
        turns = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "4"}]
        return [{"role": "user", "content": "Hi"}, *turns]

    for name in (QWEN, CODER, LLAMA):
        assert caller(name).says("", chat(OSLO)).prompt == caller(name).rendered(chat(json.loads(OSLO)))


@pytest.mark.parametrize("name", [NEMO, GPT_OSS])
def test_a_call_is_scored_in_the_tokens_that_it_was_written_in(name):
    gen = caller(name).says(WRITTEN[name].removeprefix(THOUGHT))
    scores = caller(name).llm.score(gen.text, prompt="Weather in Oslo?", tools=TOOLS)
    assert (scores.prompt, [token.id for token in scores.tokens]) == (gen.prompt, [token.id for token in gen.tokens])


@pytest.mark.parametrize("backend", ["transformers", "llama_cpp"])
def test_a_second_template_for_tools_is_used_with_a_sentencepiece_model(backend, tmp_path):
    tokenizer = tiny.sentencepiece_tokenizer(tmp_path)
    tokenizer.add_tokens(["[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]"], special_tokens=True)
    tokenizer.chat_template = {
        "default": tokenizer.chat_template,
        "tool_use": templates()["unsloth-mistral-Devstral-Small-2507"],
    }
    tokenizer.save_pretrained(tmp_path)
    tiny.random_model("llama", tokenizer).save_pretrained(tmp_path)
    tools, asked = (
        [tool("f", days=DAYS)],
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}],
    )
    with nbkit.load(tmp_path, backend=backend, n_ctx=512) as llm:
        gen = llm.generate(asked, tools=tools, tool_choice="required", seed=0)
    assert gen.prompt == tokenizer.apply_chat_template(asked, tools=tools, tokenize=False, add_generation_prompt=True)
    assert gen.text == f'[TOOL_CALLS]f[ARGS]{{"days": {gen.tool_calls[0].arguments["days"]}}}'
    assert gen.tokens[0].id == tokenizer.convert_tokens_to_ids("[TOOL_CALLS]")


def test_smollm2_needs_another_template_and_then_calls(reference, tokenizer):
    with nbkit.load(reference, tokenizer=tokenizer) as llm, pytest.raises(NbkitError, match="ignores tools"):
        llm.generate("Hi", tools=[WEATHER])
    asked = [{"role": "user", "content": "What is the weather in Oslo?"}]
    with nbkit.load(reference, tokenizer=tokenizer, chat_template=templates()[QWEN]) as llm:
        gen = llm.generate(asked, tools=[WEATHER], tool_choice="required", temperature=0, max_tokens=60)
    expected = tokenizer.apply_chat_template(
        asked, tools=[WEATHER], chat_template=templates()[QWEN], add_generation_prompt=True, return_dict=False
    )
    assert gen.prompt_ids == expected
    assert (gen.tool_calls[0].arguments["city"], gen.tool_calls[0].problem) == ("Oslo", None)
    assert [token.id for token in gen.tokens] == tokenizer.encode(gen.text)


@pytest.mark.parametrize("name", [QWEN, LFM])
def test_half_a_character_is_malformed_and_such_a_call_takes_no_result(name):
    gen = caller(name).says(WRITTEN[name].replace("Oslo", r"\ud83d"))
    with pytest.raises(NbkitError, match=r"takes no result.*half a character"):
        gen.tool_calls[0].result_message("Cold.")
    assert r"\ud83d" in caller(name).says("", [{"role": "user", "content": "Hi"}, gen.message]).prompt


def test_an_id_that_the_model_repeats_is_replaced():
    first, second = caller(MISTRAL).says("[TOOL_CALLS]time[CALL_ID]abcdefghi[ARGS]{}" * 2).tool_calls
    assert first.id == "abcdefghi" != second.id


@pytest.mark.parametrize(
    ("name", "text", "noted"),
    [
        (QWEN, WRITTEN[QWEN].replace("<tool_call>", "```json").replace("</tool_call>", "```"), True),
        (CODER, WRITTEN[CODER].removeprefix("<tool_call>"), True),
        (LLAMA, '[weather(city="Oslo")]', True),
        (LLAMA, "The weather(!) is fine.", False),
    ],
)
def test_a_call_without_its_markers_gets_a_note(name, text, noted):
    gen = caller(name).says(text)
    assert (gen.tool_calls, gen.answer, "seems to call weather" in "".join(gen.notes)) == ([], text, noted)
    assert caller(name).says(text, tool_choice="none").notes == ()


@pytest.mark.parametrize(("name", "dropped"), [(QWEN, False), ("microsoft-Phi-3.5-mini-instruct", True)])
def test_a_template_that_drops_a_result_gets_a_note(name, dropped):
    called = caller(QWEN).says(WRITTEN[QWEN])
    messages = [{"role": "user", "content": "Hi"}, called.message, called.tool_calls[0].result_message("Sleet.")]
    gen = caller(name).says("", messages, tools=None)
    assert ("Sleet." not in gen.prompt) == ("results out of the prompt" in "".join(gen.notes)) == dropped


@pytest.mark.parametrize(("name", "shown"), [(GPT_OSS, 'unit?: "C" | "F"'), (GEMMA, 'unit:{enum:[<|"|>C<|"|>')])
def test_the_model_sees_the_type_of_an_optional_pydantic_field(name, shown):
    forecast = pydantic.create_model("forecast", unit=(Literal["C", "F"] | None, None))
    assert shown in caller(name).says("", tools=[forecast]).prompt
    gen = caller(QWEN).says(tagged('{"name": "forecast", "arguments": {"unit": null}}'), tools=[forecast])
    assert summary(gen) == [("forecast", {"unit": None}, None)]
