"""Which of an engine's pending tokens become the transcript."""

import numpy as np
import pytest

from nbkit.core.audio import RATE, Audio
from nbkit.core.identity import ModelInfo
from nbkit.decoding.detokenizer import Step
from nbkit.results.subtitles import Segment
from nbkit.tasks.speech.job import SpeechJob, SpeechOptions
from nbkit.tasks.speech.timing import fitted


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


def timed(*phrases, **options):
    """Each phrase is its times, or None if it is still open, and its tokens' bytes."""
    job = job_after("", timestamps=True, **options)
    for times, *pieces in phrases:
        for piece in pieces:
            job.add_pending(Step(id=1, piece=piece, logprob=-0.1))
        if times:
            job.end_phrase(times)
    return cancelled(job)


def test_segments_hold_whole_characters_and_no_empty_or_interrupted_phrase():
    fox = "狐".encode()
    result = timed(((0, 1), b" a", fox[:2], fox[2:]), ((1, 2), b" "), ((2, 3), b" b", fox[:1]), ((3, 95), fox[1:]),
                   (None, b" open"))  # fmt: skip
    assert result.segments == [Segment(0, 1, "a狐", 0), Segment(2, 3, "b", 4), Segment(3, 90, "狐", 5)]
    assert result.text == "a狐  b狐"


def test_a_limit_leaves_the_start_of_a_segment():
    result = timed(((0, 1), b" a"), ((1, 2), b" b", b" c"), max_tokens=2)
    assert [(each.end_s, each.text) for each in result.segments] == [(1, "a"), (2, "b")]


@pytest.mark.parametrize(
    ("marked", "expected"),
    [((0, 30), (9.8, 14.2)), ((9.1, 14.9), (9.1, 14.9)), ((11, 30), (11, 14.2)), ((5, 5), (5, 5))],
)
def test_only_a_long_silence_is_taken_off_a_segment(marked, expected):
    samples = np.random.default_rng(0).normal(0, 0.001, 30 * RATE).astype(np.float32)
    samples[10 * RATE : 12 * RATE] *= 200
    samples[12 * RATE : 14 * RATE] *= 10  # a voice 26 dB quieter
    assert fitted(Audio(samples), *marked) == expected


def test_max_tokens_ends_it_inside_a_phrase():
    result = job_after("one | two three |", max_tokens=2).result()
    assert (result.text, result.stop_reason) == ("one two", "length")
