"""Which of an engine's pending tokens become the transcript."""

import numpy as np
import pytest

from nbkit.core.audio import RATE, Audio
from nbkit.core.identity import ModelInfo
from nbkit.decoding.detokenizer import Step
from nbkit.tasks.speech.job import SpeechJob, SpeechOptions


def job_after(script, **options):
    """Each word of the script is a token, but `|` ends a phrase and `?` says that the window may be silent."""
    audio = Audio(np.zeros(90 * RATE, np.float32))
    job = SpeechJob(ModelInfo(source="scripted", backend="scripted"), audio, SpeechOptions(**options))
    job.begin("", [], 0.0, windowed=True)
    for word in script.split():
        if word == "?":
            job.maybe_silent = True
        elif word == "|":
            job.end_phrase()
        else:
            job.add_pending(Step(id=1, piece=f" {word}".encode(), logprob=-0.1))
    return job


def cancelled(job):
    job.cancel()
    return job.result()


@pytest.mark.parametrize("start", ["", "?"])
def test_a_window_keeps_its_whole_phrases_and_drops_the_one_that_it_cuts(start):
    job = job_after(f"{start} one two | three | cut")
    job.end_window(0, silent=False, context_full=False)
    assert cancelled(job).text == "one two three"


def test_a_silent_window_gives_a_note_and_no_words():
    job = job_after("heard | ? made up | too")
    job.end_window(30, silent=True, context_full=False)
    result = cancelled(job)
    assert (result.text, result.notes[0]) == ("heard", "The model hears no speech in the windows from 0:30.")


def test_a_window_that_filled_the_context_is_noted():
    job = job_after("again again |")
    job.end_window(60, silent=False, context_full=True)
    assert cancelled(job).notes[0] == "From 1:00 it wrote until its context was full."


@pytest.mark.parametrize(("script", "text"), [("one | two", "one two"), ("one | ? two | three", "one")])
def test_cancelling_keeps_pending_words_unless_the_window_may_be_silent(script, text):
    assert cancelled(job_after(script)).text == text


def test_max_tokens_ends_it_inside_a_phrase():
    result = job_after("one | two three |", max_tokens=2).result()
    assert (result.text, result.stop_reason) == ("one two", "length")
