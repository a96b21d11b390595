"""The critic, which scores a picture against its description from 0 to 100."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from nbkit.core.tokens import Alternative
from nbkit.simit import prompts
from nbkit.simit.coroutines import Task
from nbkit.simit.model_calls import ModelCalls, UnusableError

if TYPE_CHECKING:
    from PIL.Image import Image

_FORM = {"regex": r" ?(Yes|No)\. Score: (100|[1-9]?[0-9])", "max_tokens": 16, "temperature": 0, "top_logprobs": 10}


def score_picture(calls: ModelCalls, image: Image, description: str, seed: int = 0) -> Task[int]:
    reply = yield from calls.reply([image, prompts.critic(description)], seed=seed, **_FORM)
    if not (number := re.search(r"-?\d+", reply.answer)) or not 0 <= float(number[0]) <= 100:
        raise UnusableError("The critic gave no score from 0 to 100.")
    return int(float(number[0]))
