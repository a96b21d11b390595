"""The critic, which scores a picture against its description from 0 to 100."""

from __future__ import annotations

import math
import re
from typing import TYPE_CHECKING

from nbkit.simit import prompts
from nbkit.simit.coroutines import Task
from nbkit.simit.model_calls import ModelCalls, UnusableError

if TYPE_CHECKING:
    from PIL.Image import Image

_VERDICT = {"regex": r" ?(Yes|No)", "max_tokens": 16, "temperature": 0, "top_logprobs": 10}


def score_picture(calls: ModelCalls, image: Image, description: str, seed: int = 0) -> Task[int]:
    """The probability of yes against no, in percent. Asked to write a score, a small model gives only 0 or 100.

    Where the backend lists no likeliest tokens, yes is 100 and no is 0.
    """
    reply = yield from calls.reply([image, prompts.critic(description)], seed=seed, **_VERDICT)
    if not (verdict := re.search(r"\b(yes|no)\b", reply.answer.lower())):
        raise UnusableError("The critic said neither yes nor no.")
    top = next((token.top for token in reversed(reply.tokens) if _word(token.text) == verdict[0]), ())
    yes, no = (sum(math.exp(each.logprob) for each in top if _word(each.text) == word) for word in ("yes", "no"))
    return round(100 * yes / (yes + no)) if yes + no else 100 * (verdict[0] == "yes")


def _word(text: str) -> str:
    return text.strip().lower()
