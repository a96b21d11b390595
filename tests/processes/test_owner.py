"""The thread that owns a model: calls, submitted jobs, steps between them, and closing."""

import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from nbkit import ModelConfig, ModelInfo, NbkitError, StopReason
from nbkit.decoding.jobs import ScoringJob
from nbkit.engines.engine_runner import EngineRunner
from nbkit.processes.owner import Owner
from tests.support.scripted import saying


class Model:
    def __init__(self):
        self.threads = [threading.get_ident()]
        self.steps_left = 0

    def step(self):
        self.steps_left -= 1
        return self.steps_left > 0

    def close(self):
        self.threads.append(threading.get_ident())


def new_job():
    return ScoringJob(ModelInfo(source="m", backend="b"), 0)


def test_one_thread_loads_runs_and_closes_and_then_lets_go():
    owner = Owner(Model)
    model, threads, thread = owner.call(lambda model: (weakref.ref(model), model.threads, threading.get_ident()))
    owner.close()
    assert threads == [thread, thread] != [threading.get_ident()] * 2
    assert model() is None
    with pytest.raises(NbkitError, match="closed"):
        owner.call(id)
    with pytest.raises(NbkitError, match="closed"):
        owner.submit(new_job(), id)


def test_an_error_ends_its_call_or_job_and_the_model_goes_on():
    owner, job = Owner(Model), new_job()
    with pytest.raises(NbkitError, match="ZeroDivisionError"):
        owner.call(lambda _: 1 / 0)
    with pytest.raises(NbkitError, match="inside one of its own calls"):
        owner.call(lambda _: owner.call(id))
    owner.submit(job, lambda _: 1 / 0)
    assert owner.call(lambda _: job.stop_reason) == StopReason.ERROR
    assert "ZeroDivisionError" in str(job.error)
    owner.close()


def test_calls_get_in_between_steps():
    owner = Owner(Model, Model.step)
    owner.call(lambda model: setattr(model, "steps_left", 10**15))
    while owner.call(lambda model: model.steps_left) > 10**15 - 3:
        pass
    assert owner.call(lambda model: model.steps_left) > 0
    owner.close()


def test_closing_cancels_jobs_at_once_and_frees_the_model_after_its_current_call():
    owner, running, queued = Owner(Model), new_job(), new_job()
    began, release, ran = threading.Event(), threading.Event(), []
    owner.submit(running, lambda _: (began.set(), release.wait(60)))
    owner.submit(queued, ran.append)
    began.wait(60)
    with ThreadPoolExecutor(1) as pool:
        closing = pool.submit(owner.close)
        assert running.wait(60)
        assert queued.wait(60)
        assert owner.owned is not None
        release.set()
        closing.result()
    assert (running.stop_reason, queued.stop_reason, ran, owner.owned) == (StopReason.USER, StopReason.USER, [], None)


def test_a_step_that_crashes_ends_every_job_and_frees_the_model():
    owner, job = Owner(Model, lambda _: 1 / 0), new_job()
    threads = owner.owned.threads
    owner.submit(job, id)
    assert job.wait(60)
    assert "The engine stopped (ZeroDivisionError" in str(job.error)
    owner.close()
    assert len(threads) == 2


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_or_interrupt_just_after_an_engine_has_loaded_frees_it_and_its_thread(error, monkeypatch):
    engine, threads = saying("a"), []

    def load():
        threads.append(threading.current_thread())
        return engine

    def fail(*_):
        raise error

    monkeypatch.setattr(engine.vocabulary, "encode", fail)  # the runner's first use of it is on the caller's thread
    with pytest.raises(error):
        EngineRunner(load, ModelConfig())
    threads[0].join(60)
    assert not threads[0].is_alive()
    assert engine.closed


def test_a_model_that_loads_after_an_interrupted_wait_is_closed_and_its_thread_ends():
    model, release, threads = Model(), threading.Event(), []

    def load():
        threads.append(threading.current_thread())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        release.wait(60)
        return model

    with pytest.raises(KeyboardInterrupt):
        Owner(load)
    release.set()
    threads[0].join(60)
    assert not threads[0].is_alive()
    assert model.threads[1:] == [threads[0].ident]
