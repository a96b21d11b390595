"""Tools in cells and chats, in a real kernel; a tool's result as a message; and the view of a call."""

import dataclasses
import datetime
import json

import numpy as np
import pandas as pd
import pytest

import nbkit
from nbkit import NbkitError, ToolCall
from nbkit.views.generation import generation_view
from tests.support.hostile import HOSTILE
from tests.support.kernel import Kernel
from tests.support.one_call import CALL, TOOLS, calling

pytestmark = pytest.mark.heavy
SETUP = """
%load_ext nbkit
import nbkit, types
from tests.support.one_call import CALL, TOOLS, calling
def weather(city: str):
    "The weather."
    raise SystemExit
now, kit = TOOLS[1], types.SimpleNamespace(weather=weather)
one, two, plain = calling(*CALL), calling(*CALL, *CALL), calling("Cold.")
"""


@pytest.fixture(scope="module")
def kernel():
    with Kernel() as running:
        running.check(SETUP)
        yield running


@pytest.mark.parametrize("words", ["weather now", "TOOLS", "{{weather}}, {{now}}", "kit.weather TOOLS[1]", "FILE now"])
def test_tools_come_from_variables_and_files(kernel, words, tmp_path):
    (file := tmp_path / "tool.json").write_text(json.dumps(TOOLS[0]))
    cell = kernel.check(f"%%generate one --tools {words.replace('FILE', str(file))} -t 0\nHi")
    assert kernel.value("[tool['function']['name'] for tool in _gen.config.tools]") == ["weather", "now"]
    assert "Tool call:\nweather" in cell.text


def test_a_misspelt_tool_gets_a_hint_and_tab_offers_tools_and_choices(kernel):
    assert "Did you mean weather" in str(kernel.run("%%generate one --tools wether\nHi").messages)
    assert "weather" in kernel.complete("%%generate --tools now wea")
    assert {"required", "weather"} <= set(kernel.complete("%%generate --tools weather --tool-choice "))


def test_a_chat_keeps_a_call_and_takes_its_result_again_and_again(kernel):
    ask, answer = (
        "%%generate one --chat talk --tools TOOLS\nHi",
        "%%generate plain --chat talk --tools TOOLS --tool-result\n4",
    )
    assert "No tool call is waiting" in str(kernel.run(answer).messages)
    assert "--chat talk --tool-result" in kernel.check(ask).text
    for _ in range(2):
        kernel.check(answer)
        _, called, result, last = kernel.value("list(talk)")
        assert called["tool_calls"][0]["function"] == {"name": "weather", "arguments": {"city": "Oslo"}}
        assert result == {
            "role": "tool",
            "tool_call_id": called["tool_calls"][0]["id"],
            "name": "weather",
            "content": "4",
        }
        assert last == {"role": "assistant", "content": "Cold."}
    assert "".join(CALL) + "<|im_end|>\n<|im_start|>user\n<tool_response>\n4\n" in kernel.value("_gen.prompt")
    assert "Dropped 1 later turn" in kernel.check(ask).text
    assert "Add --chat" in str(kernel.run("%%generate plain --tool-result\n4").messages)


def test_several_calls_are_answered_in_order(kernel):
    kernel.check("%%generate two --chat both --tools TOOLS\nHi")
    answer = "%%generate plain --chat both --tools TOOLS --tool-result\nsecond"
    assert "2 tool calls are waiting" in str(kernel.run(answer).messages)
    kernel.check("both.add_result('first')")
    kernel.check(answer)
    _, called, *results, _ = kernel.value("list(both)")
    ids = [call["id"] for call in called["tool_calls"]]
    assert [(each["tool_call_id"], each["content"]) for each in results] == list(
        zip(ids, ["first", "second"], strict=True)
    )
    assert len(set(ids)) == 2


@dataclasses.dataclass
class Reading:
    day: datetime.date
    degrees: np.float32


@pytest.mark.parametrize(
    ("value", "content"),
    [
        ("as it is", "as it is"),
        (None, "null"),
        (Reading(datetime.date(2020, 1, 2), np.float32(1.5)), '{"day": "2020-01-02", "degrees": 1.5}'),
        (pd.DataFrame({"city": ["Ås"], "n": [1]}).set_index("city"), '[{"city": "Ås", "n": 1}]'),
        (KeyError("Atlantis"), "KeyError: 'Atlantis'"),
    ],
)
def test_a_result_becomes_text(value, content):
    assert ToolCall(name="weather", id="a").result_message(value)["content"] == content


def test_a_result_that_json_cannot_hold_is_refused():
    with pytest.raises(NbkitError, match=r"result of weather .* holds the type bytes"):
        ToolCall(name="weather").result_message({"a": b""})


def test_a_thought_stays_with_a_call_but_not_with_an_answer():
    thought = "<think>", "Hm.", "</think>"
    assert calling(*thought, *CALL).generate("Hi", tools=TOOLS).message["reasoning_content"] == "Hm."
    assert calling(*thought, "No.").generate("Hi", tools=TOOLS).message == {"role": "assistant", "content": "No."}


def test_the_view_gives_the_product_of_each_parts_tokens():
    pieces = '<tool_call>\n{"name": "', "wea", "ther", '", "arguments": {"city": ', '"Os', 'lo"', "}}\n</tool_call>"
    gen = calling(*pieces, chances=[0.9, 0.8, 0.75, 1, 0.7, 0.6, 1]).generate("Hi", tools=TOOLS, temperature=0)
    lines = [line.split() for line in gen.heatmap().text.partition("Tool call:\n")[2].splitlines()]
    assert (lines[0][:2], lines[2][:3]) == (["weather", "60%"], ['"city":', '"Oslo"', "42%"])


def test_a_name_and_an_enum_show_their_rivals_whatever_token_follows():
    pieces = '<tool_call>\n{"name": "', "weather", '", "arguments": {"city": "', "Oslo", '"}}\n</tool_call>'
    tools = [{**TOOLS[0], "parameters": {"properties": {"city": {"enum": ["Oslo", "nowhere"]}}}}, TOOLS[1]]
    llm = calling(*pieces, chances=[1, 0.8, 1, 0.7, 0.6], rival="no")
    shown = " ".join(llm.generate("Hi", tools=tools, temperature=0).heatmap().text.split())
    assert 'weather 80% or "now" 20% { "city": "Oslo" 70% or "nowhere" 30% }' in shown


@pytest.mark.parametrize("form", ["heatmap", "text", "json"])
def test_a_broken_call_shows_its_text_and_problem_as_text(form):
    hostile = json.dumps("<script>" + "".join(HOSTILE))
    text = f'<tool_call>\n{{"name": "weather", "arguments": {{"city": {hostile}, oops}}}}\n</tool_call>'
    gen = calling(text).generate("Hi", tools=TOOLS)
    view = generation_view(gen, form=form)
    assert ("The call is malformed" in view.html, "oops" in view.html, "<script" in view.html) == (True, True, False)
    assert "not valid JSON" not in view.html


def test_the_explorer_branches_in_a_call_and_the_playground_carries_one_on():
    with calling(*CALL) as llm:
        explorer, playground = nbkit.explore(llm, gen := llm.generate("Hi", tools=TOOLS)), nbkit.playground(llm)
        explorer._handle({"type": "branch", "branch": 0, "at": 1, "token": gen.tokens[1].id}, [])
        playground.chat += [{"role": "user", "content": "Hi"}, gen.message, gen.tool_calls[0].result_message(4)]
        playground._handle({"type": "send", "text": "And now?", "settings": playground._settings}, [])
        for widget in (explorer, playground):
            widget._follower.join()
            widget.close()
    assert explorer.branches[1].tool_calls == gen.tool_calls
    assert "<tool_response>\n4\n" in playground.generations[0].prompt
