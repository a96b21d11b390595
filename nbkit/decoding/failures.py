"""How an error on the model's thread ends the requests that it concerns, and no others."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from nbkit.core.errors import EngineError, NbkitError, detached
from nbkit.core.tokens import StopReason
from nbkit.decoding.engine import Engine
from nbkit.decoding.logprobs import NotFiniteError
from nbkit.decoding.sequences import TokenSequence


def engine_failure(engine: Engine, error: Exception) -> NbkitError:
    cure = "The model is still loaded; if this happens again, try a shorter prompt or another backend."
    return detached(error, EngineError, f"The {engine.info.backend} engine failed", cure)


@contextmanager
def ending_on_error(sequence: TokenSequence) -> Iterator[None]:
    try:
        yield
    except NotFiniteError:
        sequence.job.finish(StopReason.ERROR, NotFiniteError.under(sequence.context))
    except BaseException as error:
        # Such as one from the caller's `accept`. Its frames hold views of the engine's own memory.
        traceback.clear_frames(error.__traceback__)
        sequence.job.finish(StopReason.ERROR, error)
