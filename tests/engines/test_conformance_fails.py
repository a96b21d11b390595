"""The suite passes a sound backend, and fails one that is broken in the way that a check is about."""

import random
from dataclasses import replace

import pytest

import nbkit
from nbkit import conformance
from nbkit.engines.runner import BackendRunner
from nbkit.plugin import Backend, Capabilities, Step

SUITE = conformance.Suite()


class Sound(Backend):
    """Its words are drawn from all that it has read. It reports no prompt, so nbkit records one for it."""

    capabilities = Capabilities(options=frozenset({"raw", "system", "top_k", "min_tokens"}))
    ignored = None
    overflow = ValueError("the prompt is too long")

    def stream(self, request):
        if self.ignored:
            request = replace(request, config=replace(request.config, **self.ignored))
        config = request.config
        if len(request.prompt) > 1000:
            raise self.overflow
        words = random.Random(repr((request.messages, config.raw, (config.top_k or 1) > 1)))
        for _ in range(max(config.min_tokens, 1 if request.prompt == SUITE.short_prompt else 100)):
            yield Step(piece=f" {words.randrange(1000)}".encode())

    def settle(self, config, asked):
        return super().settle(config if "top_k" in asked else replace(config, top_k=1), asked)


class Crashing(Sound):
    overflow = IndexError("list index out of range")


class RecordingAPenalty(Sound):
    def settle(self, config, asked):
        return replace(super().settle(config, asked), repetition_penalty=1.1)


def ignoring(**off):
    return type("Ignoring", (Sound,), {"ignored": off})


def option(name):
    return lambda llm, answer: SUITE.test_an_option_is_recorded_or_refused(llm, answer, name)


def run(check, kind):
    with nbkit.LLM(BackendRunner(kind("model", nbkit.ModelConfig()))) as llm:
        check(llm, SUITE.greedy(llm, max_tokens=12))


@pytest.mark.parametrize(
    ("check", "broken"),
    [
        (option("repetition_penalty"), RecordingAPenalty),
        (option("system"), ignoring(system=None)),
        (option("raw"), ignoring(raw=False)),
        (SUITE.test_declared_options_take_effect, ignoring(top_k=1)),
        (SUITE.test_declared_options_take_effect, ignoring(min_tokens=0)),
        (SUITE.test_a_prompt_past_the_context_is_refused, Crashing),
    ],
    ids=["unlisted penalty", "system", "raw", "top_k", "min_tokens", "overflow"],
)
def test_a_check_tells_a_broken_backend_from_a_sound_one(check, broken):
    run(check, Sound)
    with pytest.raises(AssertionError):
        run(check, broken)
