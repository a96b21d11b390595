"""`%transcribe`, and a transcript as it streams, in a real kernel."""

import re

import numpy as np
import pytest
import soundfile

from tests.support.kernel import Kernel
from tests.support.voice import RATE, spoken

pytestmark = [pytest.mark.heavy, pytest.mark.extras]
SENTENCES = ["The train left the station early in the morning.", "A farmer was walking across the field with his dog."]
ROW = re.compile(r"0:00\.0 – 0:0\d\.\d  The train")


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transcribe")
    samples = np.concatenate([np.pad(spoken(text), (0, 2 * RATE)) for text in SENTENCES])
    soundfile.write(folder / "talk.wav", samples, RATE)
    soundfile.write(folder / "long.wav", np.tile(samples, 120), RATE)
    with Kernel(cwd=folder) as running:
        running.check("%load_ext nbkit\n%model openai/whisper-tiny --as whisper")
        yield running


def test_it_shows_segments_and_saves_subtitles(kernel):
    cell = kernel.check("%transcribe talk.wav --timestamps --language en --save talk.srt -o talk")
    assert ROW.search(cell.text)
    assert cell.html.count("<i title>") == kernel.value("len(talk.tokens)")
    assert kernel.value("[each.text for each in _transcript.segments]") == SENTENCES
    assert kernel.value("open('talk.srt').read().splitlines()[2::4]") == SENTENCES


@pytest.mark.parametrize(
    "code", ["%transcribe whisper long.wav --timestamps", "whisper.transcribe('long.wav', timestamps=True)"]
)
def test_segments_stream_and_stay_after_an_interrupt(kernel, code):
    cell, _ = kernel.interrupt_when(code, lambda cell: ROW.search(cell.text) and "Transcribing" in cell.text)
    assert ROW.search(cell.text)
    assert "Transcribing" not in cell.text
    assert "interrupted (user)" in cell.text
    assert kernel.value("' '.join(each.text for each in whisper.last.segments) == whisper.last.text")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "needs a recording"),
        ("whisper", "needs a recording"),
        ("tlak.wav", "no variable or file"),
        ("talk.wav --save talk.vtt", "Add --timestamps"),
        ("talk.wav --save talk.wav", "End the name in .srt"),
    ],
)
def test_a_wrong_line_is_refused(kernel, line, message):
    assert message in kernel.run(f"%transcribe {line}").printed("stderr")
