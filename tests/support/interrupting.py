"""Real interrupts at chosen moments, and what a run over a frame must have kept after them."""

import json
import signal
import sys
from contextlib import contextmanager

from nbkit.models.base import client_of


@contextmanager
def interrupting(*moments):
    """Send SIGINT at these counts of function calls and returns on this thread. Gives the list of those sent."""
    sent, count = [], 0

    def count_event(*_):
        nonlocal count
        if (count := count + 1) in moments:
            sent.append(count)
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(count_event)
    try:
        yield sent
    finally:
        sys.setprofile(None)


@contextmanager
def requests_of(llm):
    """Every job that the model starts within the block."""
    jobs, runner = [], client_of(llm).runner()

    def start(*arguments):
        jobs.append(type(runner).start_generating(runner, *arguments))
        return jobs[-1]

    runner.start_generating = start
    try:
        yield jobs
    finally:
        del runner.start_generating


def faults_in(answers, jobs, checkpoint):
    """What is amiss with the frame and the new checkpoint of an interrupted run, whose rows made `jobs` in order."""
    if not all(job.done for job in jobs):
        return ["a request is still running"]
    finished = {at: job.result().answer for at, job in enumerate(jobs) if job.stop_reason != "user"}
    kept = {at: text for at, text in enumerate(answers.output) if answers.stop_reason.iloc[at] != "user"}
    lines = checkpoint.read_text().splitlines()[1:] if checkpoint.exists() else []
    saved = sorted(json.loads(line)["output"] for line in lines)
    faults = {"the frame differs": kept != finished, "the checkpoint differs": saved != sorted(finished.values())}
    return [fault for fault, found in faults.items() if found]
