"""The window of running jobs, and the block that keeps a partial result."""

import signal

import pytest

from nbkit.core.errors import InputError
from nbkit.core.identity import ModelInfo
from nbkit.core.tokens import StopReason
from nbkit.decoding.jobs import ScoringJob
from nbkit.models.partial import keeping
from nbkit.models.window import job_window
from tests.support.scripted import saying


def new_jobs(count):
    return [ScoringJob(ModelInfo(source="a", backend="b"), 0) for _ in range(count)]


def interrupt(*_):
    signal.raise_signal(signal.SIGINT)


def fail(*_):
    raise InputError("the cause")


@pytest.mark.parametrize(("weight", "most"), [(1, 4), (2, 2), (9, 1)])
def test_it_fills_to_its_size_and_hands_jobs_back_as_they_end(weight, most):
    jobs, running, ended, finished, sizes = new_jobs(10), [], [], [], []

    def finish_the_newest_when_full():
        sizes.append(len(running))
        if running and (len(running) == most or len(running) + len(finished) == len(jobs)):
            finished.append(running.pop())
            finished[-1].finish(StopReason.COMPLETED)

    with job_window(4, finish_the_newest_when_full) as window:
        for job in window.paced(jobs):
            assert sum(not each.done for each in running) < most
            running.append(job)
            window.add(job, ended.append, weight)
    assert ended == finished
    assert (len(ended), max(sizes)) == (10, most)


def test_a_full_window_takes_no_more_items():
    jobs, ticks = iter(new_jobs(5)), []

    def give_up():
        ticks.append(1)
        if len(ticks) > 3:
            fail()

    def work():
        with job_window(2, give_up) as window:
            for job in window.paced(jobs):
                window.add(job)

    with pytest.raises(InputError):
        work()
    assert len(list(jobs)) == 3


@pytest.mark.parametrize(("stop", "raised"), [(interrupt, KeyboardInterrupt), (fail, InputError)])
def test_being_cut_short_cancels_the_rest_and_hands_back_each_job_once(stop, raised):
    first, second, third, follow_up = new_jobs(4)
    ended = []

    def work():
        with job_window() as window:
            window.add(first, lambda job: (ended.append(job), stop()))
            window.add(second, lambda job: (ended.append(job), window.add(follow_up, ended.append), fail()))
            window.add(third, ended.append)
            first.finish(StopReason.COMPLETED)
            window.wait()

    with pytest.raises(raised):
        work()
    assert ended == [first, second, third, follow_up]
    assert [job.stop_reason for job in ended] == ["completed", "user", "user", "user"]


@pytest.mark.parametrize(
    ("stop", "raised", "reason"), [(interrupt, KeyboardInterrupt, "user"), (fail, InputError, "error")]
)
def test_a_result_is_stored_with_why_it_ended_despite_another_interrupt(stop, raised, reason):
    stored = []
    with pytest.raises(raised), keeping(lambda why: (raised is InputError or interrupt(), why)[1], stored.append):
        stop()
    assert stored == [reason]


def test_a_whole_result_is_stored_and_none_is_not():
    stored = []
    with keeping(lambda reason: [reason], stored.append) as kept:
        assert stored == []
    with pytest.raises(InputError), keeping(lambda _: None, stored.append):
        fail()
    assert stored == [kept.result] == [["completed"]]


def test_a_batch_that_is_refused_leaves_the_last_one():
    llm = saying("a").llm()
    llm.generate_batch(["one", "two"])
    with pytest.raises(InputError, match="takes no images"):
        llm.generate_batch(["three"], images="cat.png")
    assert [answer.prompt for answer in llm.last_batch] == ["one", "two"]
