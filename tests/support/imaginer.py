"""A scripted VLM for SIMIT: it tells which stage a prompt is from, and says what it was told to for that stage."""

import itertools
import json
import math
import re
import threading
from dataclasses import dataclass

from PIL import Image

import nbkit
from nbkit.core.tokens import Alternative
from nbkit.engines.backend import OPTIONS
from nbkit.engines.runner import BackendRunner
from nbkit.plugin import Backend, Capabilities, Report, Step
from nbkit.simit import SIMIT, SIMITConfig
from tests.support.simit_specs import SPECS

PICTURE = Image.new("RGB", (64, 48), "teal")
QUESTION = "What is the secret?"
HANG = object()
"""A reply that never comes."""
_STAGES = {
    "repair": "That failed",
    "spec": "Write the JSON",
    "triplets": "Invent",
    "question": "Write one short question",
    "answer": "very brief answer",
    "description": "Describe, in one sentence",
    "route": "What kind of picture",
    "critic": "Is that true?",
    "revision": "Rewrite the description",
    "final": "\nAnswer: ",
    "first": "",
}


@dataclass
class Call:
    stage: str
    parts: list
    turns: int
    config: object
    scored: str | None
    cancelled: threading.Event

    @property
    def text(self):
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def images(self):
        return [part for part in self.parts if not isinstance(part, str)]


def triplet(number):
    return {"question": f"How many stars are in sky {number}?", "answer": "5", "description": f"Stars, take {number}."}


def batch(*triplets):
    return json.dumps({"examples": list(triplets)})


class Imaginer(Backend):
    """A stage's script is a reply, a function of the call, or a list of those whose last one repeats.

    A reply is text, a pair of text and confidence, an error to raise, or HANG. For `scored` it is a confidence.
    The critic's may be a number, the percentage of yes against no.
    """

    concurrency = 64

    def __init__(self, *, options=OPTIONS, score=True, **script):
        super().__init__("imaginer", nbkit.ModelConfig(backend="scripted"))
        self.capabilities = Capabilities(images=True, logprobs=True, score=score, options=frozenset(options))
        self.calls, self._lock, numbers = [], threading.Lock(), itertools.count()
        usual = {
            "first": ("three", 0.7),
            "triplets": lambda call: batch(*(triplet(next(numbers)) for _ in range(int(call.text.split()[1])))),
            "question": lambda call: triplet(next(numbers))["question"],
            "answer": "5",
            "description": "Five red stars.",
            "route": "shapes",
            "spec": json.dumps(SPECS["shapes"][0]),
            "repair": json.dumps(SPECS["shapes"][1]),
            "critic": "80",
            "revision": "Five big red stars on white.",
            "scored": 0.5,
            "final": ("five", 0.8),
        }
        self._script = {**usual, **script}

    def of(self, stage):
        return [call for call in self.calls if call.stage == stage]

    @property
    def stages(self):
        return [call.stage for call in self.calls]

    def stream(self, request):
        reply = self._reply(request)
        text, confidence = reply if isinstance(reply, tuple) else (reply, 0.5)
        yield Report(prompt_tokens=10)
        yield from [text] if isinstance(text, Step) else _steps(text, confidence)

    def score(self, request, text, echo):
        confidence = self._reply(request, text)
        yield Report(prompt_tokens=10)
        yield from _steps(text, confidence)

    def _reply(self, request, scored=None):
        content = request.messages[-1]["content"]
        parts = [content] if isinstance(content, str) else [part.get("image", part.get("text")) for part in content]
        call = Call("scored", parts, len(request.messages), request.config, scored, threading.Event())
        request.when_done(call.cancelled.set)
        if scored is None:
            call.stage = next(stage for stage, mark in _STAGES.items() if mark in call.text)
        with self._lock:
            reply = self._script[call.stage]
            if isinstance(reply, list):
                reply = reply[min(len(self.of(call.stage)), len(reply) - 1)]
            self.calls.append(call)
        reply = reply(call) if callable(reply) else reply
        if isinstance(reply, BaseException):
            raise reply
        if reply is HANG:
            assert call.cancelled.wait(60), "nothing cancelled the request"
            return 0.5 if scored else ""
        return _verdict(int(reply) / 100) if call.stage == "critic" and re.fullmatch("[1-9][0-9]", reply) else reply


def _verdict(share):
    """As from a real model, yes has two spellings, and a third word takes some of the probability."""
    odds = {" Yes": 0.6 * share, " yes": 0.2 * share, " No": 0.8 * (1 - share), " The": 0.2}
    top = [Alternative(None, word, math.log(odds[word])) for word in sorted(odds, key=odds.get, reverse=True)]
    said = max(" Yes", " No", key=odds.get)
    return Step(piece=said.encode(), logprob=math.log(odds[said]), top=top)


def _steps(text, confidence):
    for word in re.findall(r"\s*\S+", text):
        yield Step(piece=word.encode(), logprob=None if confidence is None else math.log(confidence))


def imaginer(**script):
    backend = Imaginer(**script)
    return nbkit.VLM(BackendRunner(backend)), backend


def scripted(script=None, *, image_generator=None, **config):
    vlm, backend = imaginer(**script or {})
    return SIMIT(vlm, SIMITConfig(**config), image_generator=image_generator), backend
