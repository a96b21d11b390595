"""`tools=` in `map`."""

import numpy as np
import pandas as pd
import pytest

import nbkit
from nbkit.models.base import client_of
from nbkit.models.mapping.run import MapRun
from nbkit.models.mapping.voting import Voting
from nbkit.results.rows import Draws, Row
from tests.support.scripted import END, ByteVocabulary, ScriptedEngine
from tests.support.templates import templates

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Tromsø", "days": 2.5}}\n</tool_call>'
FRAME = pd.DataFrame({"reply": [f"Let me see.\n{CALL}\n{CALL}".encode().hex(), b"No.".hex(), CALL[:50].encode().hex()]})
TROMSO = {"name": "weather", "arguments": {"city": "Tromsø", "days": 2.5}}


def weather(city: str, days: float = 1):
    """Give the forecast."""


def clock():
    """Give the time."""


@pytest.fixture
def llm():
    """Under Qwen's template, it says what the user wrote in hexadecimal."""

    def logits(history, _):
        asked, _, said = bytes(history).rpartition(b"user\n")[2].partition(b"<|im_end|>\n<|im_start|>assistant\n")
        return 30 * np.eye(257)[[*bytes.fromhex(asked.decode()), END][len(said)]]

    vocabulary = ByteVocabulary(chat_template=templates()["Qwen-Qwen2.5-7B-Instruct"])
    return ScriptedEngine(vocabulary, logits).llm()


def test_calls_are_plain_data_that_survives_a_checkpoint(llm, tmp_path):
    result, again = (llm.map(FRAME, "{{reply}}", tools=[weather], checkpoint=tmp_path / "rows") for _ in range(2))
    assert llm.stats.finished == 3
    pd.testing.assert_frame_equal(result, again)
    assert result.tool_calls[:2].tolist() == [[TROMSO, TROMSO], []]
    assert (result.output[:2].tolist(), result.error[:2].tolist()) == (["Let me see.", "No."], [None, None])
    (broken,) = result.tool_calls[2]
    assert (broken["text"], broken["problem"]) == (CALL[:50], result.error[2])


def test_the_tools_are_part_of_a_rows_key(llm, tmp_path):
    def requests(**options):
        before = llm.stats.finished
        llm.map(FRAME[1:2], "{{reply}}", checkpoint=tmp_path / "rows", **options)
        return llm.stats.finished - before

    as_schemas = nbkit.GenerationConfig(tools=[weather]).tools
    changes = [{}, {"tools": [weather]}, {"tools": [weather, clock]}, {"tools": [weather], "tool_choice": "none"}]
    with pytest.warns(UserWarning, match="tool(s|_choice) changed"):
        assert [requests(**options) for options in [*changes, {}, {"tools": list(as_schemas)}]] == [1, 1, 1, 1, 0, 0]


def test_samples_vote_on_their_calls_and_a_broken_one_cannot_win():
    def calling(arguments, output="", **more):
        return Row(output=output, stop_reason="eos", tool_calls=[{"name": "weather", "arguments": arguments, **more}])

    broken, best = calling({}, problem="It broke."), calling({"city": "Oslo", "days": 2})
    samples = [*[broken] * 3, calling({"city": "Rome"}), best, calling({"days": 2.0, "city": "Oslo"}, "Well.")]
    row = Voting(6).winner(0, Draws.of(samples), nbkit.GenerationConfig(tools=[weather]))
    assert (row.tool_calls, row.tally) == (best.tool_calls, (2, 3, 0))


def test_the_view_shows_and_counts_the_calls(llm):
    (run := MapRun(client_of(llm), FRAME, "{{reply}}", nbkit.GenerationConfig(tools=[weather]))).run()
    text = run.view().ended("out").text
    assert "weather: 1, (no call): 1" in text
    assert 'weather(city="Tromsø"' in text
