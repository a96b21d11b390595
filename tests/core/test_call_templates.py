"""Tool calls through every chat template in llama.cpp's source archive, against transformers and jsonschema."""

import re

import jsonschema
import pytest

from nbkit import NbkitError
from tests.support.calling import DAYS, STRING, TOOLS, Caller, tool
from tests.support.templates import templates

IGNORING = re.compile("-tts|ASR|SmolLM3|[Dd]eep[Ss]eek-([Rr]1|V3.1)|firefunction|gemma-2|translategemma|rwkv|Phi-3.5")
UNKNOWN = {
    *("LFM2-8B-A1B", "LFM2.5-Instruct", "ibm-granite-granite-3.3-2B-Instruct"),  # they write no call
    *("Kimi-K2-Instruct", "Kimi-K2-Thinking"),  # transformers' sandbox refuses their calls too
    *("GigaChat3-10B-A1.8B", "MiniMax-M3", "meetkai-functionary-medium-v3.2"),
}
KNOWN = [name for name in templates() if not IGNORING.search(name) and name not in UNKNOWN]
ASKED = [{"role": "user", "content": "Weather in Oslo?"}]
CALLS = [
    ("note", {"body": "7 < 8,\n{é} ", "place": {"at": [1.5, True]}, "tags": ["a", "b c"]}),
    ("weather", {"city": "1234", "days": 3, "hourly": False}),
    ("time", {}),
]
SHORT = {**STRING, "maxLength": 4}
HELD = [
    tool("weather", ["unit"], city=SHORT, unit={**STRING, "enum": ["C", "Celsius"]}, days=DAYS),
    tool("note", tags={"type": "array", "items": SHORT, "maxItems": 2}, urgent={"type": "boolean"}),
]


def assistant(calls, **more):
    written = [
        {"id": f"a1b2c3d4{at}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for at, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "tool_calls": written, **more}


def as_the_template_writes(model, calls):
    """The reply that makes the prompt into the whole conversation; or `None` if the template has no such turn."""
    prompt, turns = model.rendered(ASKED).partition("Oslo?")[2], []
    for more in ({}, {"content": ""}, {"content": "", "reasoning_content": "Hm.", "thinking": "Hm."}):
        try:
            turns.append(model.rendered([*ASKED, assistant(calls, **more)], generation_prompt=False))
        except Exception:
            continue
    turns = [turn.partition("Oslo?")[2] for turn in turns]
    turns = [turn for turn in turns if all(name in turn for name, _ in calls)]
    if "Write 'Action:'" in prompt:  # Command R+ puts its instructions after the last turn
        return turns[0].partition("<|CHATBOT_TOKEN|>")[2].partition("<|START_OF_TURN")[0]
    # Some prompts open or close a thought that the turn lacks.
    opened, closed = (
        prompt.rstrip().removesuffix("<think>"),
        re.sub(r"(<think>\s*)?</think>|<\|channel>.*|Here are my reasoning.*", "", prompt, flags=re.S),
    )
    for start, more in ((prompt.rstrip(), ""), (opened, "</think>"), (closed, "")):
        for turn in turns:
            if turn.startswith(start):
                rest = turn.removeprefix(start)
                return rest if rest.startswith(more) else more + rest.removeprefix("</think>")
    assert not turns, (prompt, turns)
    return None


def sent_back(gen):
    calls = gen.tool_calls
    written = [{"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}} for c in calls]
    turn = {"role": "assistant", "content": gen.answer, "reasoning_content": "", "thinking": "", "tool_calls": written}
    return [*ASKED, turn, *(call.result_message("4 degrees") for call in calls)]


@pytest.mark.parametrize("name", KNOWN)
def test_calls_go_round(name):
    model = Caller(name)
    with model.llm as llm:
        assert (plain := model.says("It is cold.")).prompt == model.rendered(ASKED)
        assert plain.tool_calls == []
        for calls in (CALLS[:1], CALLS):
            if (reply := as_the_template_writes(model, calls)) is None:
                assert len(calls) > 1
                continue
            gen = model.says(reply)
            assert [(call.name, call.arguments) for call in gen.tool_calls] == calls, gen.text
            assert [call.problem for call in gen.tool_calls] == [None] * len(calls)
            assert (gen.answered, gen.answer) == (True, "")
            assert all(gen.text[slice(*call.name_span)] == call.name for call in gen.tool_calls)
            again = model.says("", messages := sent_back(gen))
            assert again.prompt == model.rendered(messages)
            assert again.prompt_ids == model.tokenizer.encode(again.prompt, add_special_tokens=False)
        for seed, choice in enumerate(("required", "weather", "note")):
            gen = llm.generate(ASKED, tools=HELD, tool_choice=choice, seed=seed, temperature=1, max_tokens=900)
            (call,) = gen.tool_calls
            assert (call.problem, gen.answer, gen.incomplete) == (None, "", False), gen.text
            assert choice in (call.name, "required")
            jsonschema.validate(call.arguments, HELD[call.name == "note"]["function"]["parameters"])
            assert model.says("", sent_back(gen), HELD).prompt == model.rendered(sent_back(gen), HELD)


def test_the_other_templates_say_what_they_lack():
    for name in templates().keys() - KNOWN:
        with (model := Caller(name)).llm:
            if name not in UNKNOWN:
                with pytest.raises(NbkitError, match=r"ignores tools.* chat_template"):
                    model.says("")
                continue
            gen = model.says('<tool_call>{"name": "time", "arguments": {}}</tool_call>')
            assert (gen.prompt, gen.tool_calls) == (model.rendered(ASKED), [])
            assert "format of this model's tool calls is unknown" in gen.notes[0]
            with pytest.raises(NbkitError, match="tool calls is unknown"):
                model.llm.generate("Hi", tools=TOOLS, tool_choice="required")
