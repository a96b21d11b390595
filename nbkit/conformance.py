"""Tests that every backend must pass, and that check what it declares. They need pytest.

    class TestMine(nbkit.conformance.Suite):
        def load(self):
            return nbkit.load("my-model", backend="mine")

The model must answer `prompt` with at least 24 tokens. One that declares `raw` or `system` needs a chat template.
"""

from __future__ import annotations

import math
import pickle
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import pytest

from nbkit import LLM, Generation, NbkitError, StopReason
from nbkit.core.config import CONSTRAINTS, GenerationConfig
from nbkit.core.options import options_of
from nbkit.engines.backend import LEFT_OUT, OPTIONS

# A value of each option that is not its default. `_value` finds one for any other number.
_VALUES: dict[str, Any] = {
    "temperature": 0.5,
    "repetition_penalty": 1.5,
    "presence_penalty": 1.0,
    "frequency_penalty": 1.0,
    "seed": 1,
    "system": "Be brief.",
    "raw": True,
    "think": True,
    "template_args": {"enable_thinking": True},
    "tools": [{"name": "look_up", "description": "Look a word up."}],
    "tool_choice": "none",
    "top_logprobs": 2,
    "accept": lambda token: True,
    "choices": ("red", "green"),
    "regex": "red|green",
    "schema": {"enum": ["red", "green"]},
    "grammar": 'root ::= "red" | "green"',
}
_ABOUT_LENGTH = r"(?i)context|\blong|length|\blarge|exceed|tokens|words|characters"


class Suite:
    prompt = "Why is the sky blue?"
    unicode_prompt = "🦊 狐 🦊 狐 🦊 狐 🦊 狐 🦊 狐"
    """Sent raw where that is possible. The greedy answer must have a character that is not ASCII."""
    short_prompt = "What is 2 + 2? Answer with one word."
    """If the greedy answer ends within 24 tokens, `min_tokens` must make it longer."""
    tolerance = 0.01
    """How far apart two logprobs of the same token may be."""

    def load(self) -> LLM:
        raise NotImplementedError("Define load(), to return the model under test.")

    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls) -> Iterator[LLM]:
        with cls().load() as model:
            yield model

    @pytest.fixture(scope="class")
    @classmethod
    def answer(cls, llm: LLM) -> Generation:
        return cls().greedy(llm, max_tokens=12)

    @pytest.fixture(scope="class")
    @classmethod
    def longer(cls, llm: LLM) -> Generation:
        return cls().greedy(llm, max_tokens=24)

    def greedy(self, llm: LLM, prompt: Any = None, **options: Any) -> Generation:
        return llm.generate(prompt or self.prompt, **_greedy(llm), **options)

    def test_an_answer_is_whole_plain_data(self, answer: Generation, tmp_path: Any) -> None:
        _assert_lined_up(answer)
        assert answer.stop_reason == StopReason.LENGTH
        assert len(answer.tokens) == answer.profile.generated_tokens == 12
        assert self.prompt in answer.prompt
        assert 0 < (answer.profile.ttft_s or 0) <= (answer.profile.total_time_s or 0)
        answer.save(tmp_path / "answer.json")
        assert Generation.load(tmp_path / "answer.json") == pickle.loads(pickle.dumps(answer)) == answer

    def test_streaming_gives_the_same_answer_again(self, llm: LLM, answer: Generation) -> None:
        streamed = llm.stream(self.prompt, max_tokens=12, **_greedy(llm))
        assert [token.text for token in streamed] == [token.text for token in answer.tokens]

    def test_tokens_have_what_is_declared_and_nothing_else(self, llm: LLM, answer: Generation) -> None:
        declared = llm.capabilities
        for token in answer.tokens:
            assert (token.id is not None) == declared.token_ids
            assert (token.logprob is not None) == declared.logprobs
            assert (token.entropy is not None) == declared.entropy
            assert len(token.top) == (5 if "top_logprobs" in declared.options else 0)
            assert (token.logprob or 0) <= 0
            if token.top:
                logprobs = [other.logprob for other in token.top]
                assert logprobs == sorted(logprobs, reverse=True)
                assert (token.rank, token.logprob, token.text) == (1, logprobs[0], token.top[0].text)
                assert sum(map(math.exp, logprobs)) < 1.001

    @pytest.mark.parametrize("name", sorted(OPTIONS))
    def test_an_option_is_recorded_or_refused(self, llm: LLM, answer: Generation, name: str) -> None:
        options = {**_greedy(llm), name: _value(name), "max_tokens": 2}
        if name not in llm.capabilities.options:
            with pytest.raises(NbkitError, match=rf"\b{name}\b"):
                llm.generate(self.prompt, **options)
            assert getattr(answer.config, name) == LEFT_OUT[name]
        elif name not in ("think", "template_args", "tools", "accept"):  # three need a template, and one is not kept
            recorded = llm.generate(self.prompt, **options)
            assert getattr(recorded.config, name) == _value(name)
            # nbkit records the option and the prompt itself, so only a different answer shows that the model read them.
            if name in ("raw", "system"):
                assert self.prompt == recorded.prompt if name == "raw" else _value(name) in recorded.prompt
                assert not _alike(self.greedy(llm, max_tokens=12, **{name: _value(name)}), answer, self.tolerance)

    def test_declared_options_take_effect(self, llm: LLM, answer: Generation) -> None:
        options, start = llm.capabilities.options, "".join(token.text for token in answer.tokens[:6])
        hot = {"temperature": 2, "top_k": 40, "seed": 1}
        wide: dict[str, Any] = {name: value for name, value in hot.items() if name in options}
        if wide.keys() - {"seed"}:
            assert llm.generate(self.prompt, **wide, max_tokens=6).text != start
        for name, value in {"top_k": 1, "top_p": 0.001, "min_p": 1}.items():
            if name in options:
                narrowed = llm.generate(self.prompt, **{**wide, name: value}, max_tokens=6)
                assert narrowed.text == start, name
                # Logprobs are those of the raw distribution, whatever the sampler does.
                if narrowed.tokens[0].logprob is not None:
                    assert _logprobs(narrowed) == pytest.approx(_logprobs(answer)[:6], abs=self.tolerance), name
        if "top_logprobs" in options and llm.capabilities.logprobs:
            assert len(self.greedy(llm, top_logprobs=2, max_tokens=1).tokens[0].top) == 2
        if "accept" in options:
            first = answer.tokens[0].id
            assert self.greedy(llm, accept=lambda token: token != first, max_tokens=1).text != answer.tokens[0].text
        if "min_tokens" in options:
            assert len(self.greedy(llm, stop=answer.tokens[1].text, min_tokens=4, max_tokens=4).tokens) == 4
            more = len(self.greedy(llm, self.short_prompt, max_tokens=24).tokens) + 1
            assert len(self.greedy(llm, self.short_prompt, min_tokens=more, max_tokens=more).tokens) == more

    @pytest.mark.parametrize("name", ["repetition_penalty", "presence_penalty", "frequency_penalty"])
    def test_a_declared_penalty_takes_effect(self, llm: LLM, longer: Generation, name: str) -> None:
        reward = {name: 0.1 if name == "repetition_penalty" else -2}
        if name in llm.capabilities.options:
            assert self.greedy(llm, max_tokens=24, **reward).text != longer.text
        else:
            with pytest.raises(NbkitError, match=name):
                self.greedy(llm, **reward)

    @pytest.mark.parametrize("name", CONSTRAINTS)
    def test_a_constraint_holds_or_is_refused(self, llm: LLM, name: str) -> None:
        if name not in llm.capabilities.options:
            with pytest.raises(NbkitError, match=name):
                self.greedy(llm, **{name: _VALUES[name]})
            return
        answer = self.greedy(llm, max_tokens=20, **{name: _VALUES[name]})
        assert (answer.value or answer.text) in ("red", "green")
        if name == "choices":
            assert answer.confidence == (answer.choice_probs or {}).get(answer.text)
        elif llm.capabilities.logits:
            assert 0 < (answer.confidence or 0) <= 1

    def test_branching_on_an_answers_own_token_repeats_it_or_is_refused(self, llm: LLM, answer: Generation) -> None:
        own = answer.tokens[5].id or 0
        if llm.capabilities.logits:
            assert llm.branch(answer, 5, own).text == answer.text
        else:
            with pytest.raises(NbkitError, match="cannot branch"):
                llm.branch(answer, 5, own)

    def test_a_seed_repeats_a_sampled_answer(self, llm: LLM) -> None:
        drawn = llm.generate(self.prompt, max_tokens=8)
        assert (drawn.seed is not None) == ("seed" in llm.capabilities.options)
        if drawn.seed is not None:
            first, other, again = (
                llm.generate(self.prompt, seed=s, temperature=2, max_tokens=8).text for s in (0, 1, 0)
            )
            assert first == again != other

    def test_a_stop_string_is_cut_out_even_across_tokens(self, llm: LLM, answer: Generation) -> None:
        boundary = answer.tokens[6].offset
        stop = answer.text[boundary - 1 : boundary + 2]
        stopped = self.greedy(llm, stop=stop, max_tokens=12)
        assert (stopped.text, stopped.stop_reason) == (answer.text.partition(stop)[0], StopReason.STOP_SEQUENCE)
        _assert_lined_up(stopped)

    def test_a_stop_id_ends_the_answer_or_is_refused(self, llm: LLM, answer: Generation) -> None:
        ids = [token.id for token in answer.tokens]
        if not llm.capabilities.token_ids:
            with pytest.raises(NbkitError, match="token ids"):
                self.greedy(llm, stop=[7])
            return
        stopped = self.greedy(llm, stop=[ids[3]], max_tokens=12)
        assert [token.id for token in stopped.tokens] == ids[: ids.index(ids[3])]
        assert (stopped.stop_reason, stopped.end_token and stopped.end_token.id) == (StopReason.STOP_SEQUENCE, ids[3])

    def test_characters_arrive_whole(self, llm: LLM) -> None:
        raw = {"raw": True} if "raw" in llm.capabilities.options else {}
        answer = self.greedy(llm, self.unicode_prompt, max_tokens=12, **raw)
        _assert_lined_up(answer)
        whole = answer.text.removesuffix("\ufffd")  # max_tokens may cut the last one
        assert not whole.isascii()
        assert "\ufffd" not in whole

    def test_tokenizing_works_or_is_refused(self, llm: LLM, answer: Generation) -> None:
        text = "A fox 🦊\n  (狐)"
        if llm.capabilities.tokenize:
            assert llm.detokenize(llm.tokenize(text)) == text
            assert self.greedy(llm, answer.prompt_ids, max_tokens=12).text == answer.text
            return
        for attempt in (lambda: llm.tokenize(text), lambda: llm.detokenize([7]), lambda: llm.generate([7])):
            with pytest.raises(NbkitError, match="token ids"):
                attempt()

    def test_scoring_agrees_with_generating_or_is_refused(self, llm: LLM, answer: Generation) -> None:
        if not llm.capabilities.score:
            with pytest.raises(NbkitError, match="score"):
                llm.score(answer.text)
            return
        scores = llm.score(answer.text, prompt=self.prompt)
        assert scores.text == answer.text
        assert [token.logprob for token in scores.tokens] == pytest.approx(_logprobs(answer), abs=self.tolerance)
        alone = llm.score("A fox 🦊 (狐)")
        assert alone.text == "A fox 🦊 (狐)"
        assert [token.logprob is None for token in alone.tokens] == [True] + [False] * (len(alone.tokens) - 1)

    def test_leaving_a_stream_cancels_and_frees_the_model(self, llm: LLM, answer: Generation) -> None:
        stream = llm.stream(self.prompt, **_greedy(llm))
        for _ in stream:
            break
        assert stream.result().stop_reason == StopReason.USER
        assert stream.result().tokens[0].text == answer.tokens[0].text
        assert self.greedy(llm, max_tokens=12).text == answer.text

    def test_a_prompt_past_the_context_is_refused(self, llm: LLM, answer: Generation) -> None:
        words = llm.info.n_ctx or 500_000
        with pytest.raises(NbkitError, match=rf"\b{llm.info.n_ctx}\b" if llm.info.n_ctx else _ABOUT_LENGTH):
            self.greedy(llm, "a b " * words, max_tokens=1)
        assert self.greedy(llm, max_tokens=12).text == answer.text

    def test_closing_settles_what_is_running(self, llm: LLM) -> None:
        """Last, since it closes the model that the others share."""
        stream = llm.stream(self.prompt, **_greedy(llm))
        next(stream)
        llm.close()
        llm.close()
        assert stream.result().stop_reason == StopReason.USER
        with pytest.raises(NbkitError, match="closed"):
            llm.generate(self.prompt)


def _greedy(llm: LLM) -> dict[str, Any]:
    return {"temperature": 0} if "temperature" in llm.capabilities.options else {}


def _value(name: str) -> Any:
    """For a number that is not listed: the middle of its bounds, or 2 if it has only a lower one."""
    if name in _VALUES:
        return _VALUES[name]
    declared = options_of(GenerationConfig)[name]
    return (declared.kind or float)(sum(declared.bounds) / 2) if len(declared.bounds) == 2 else 2


def _alike(one: Generation, other: Generation, tolerance: float) -> bool:
    same_prompt = one.profile.prompt_tokens == other.profile.prompt_tokens
    return same_prompt and one.text == other.text and _logprobs(one) == pytest.approx(_logprobs(other), abs=tolerance)


def _logprobs(answer: Generation) -> list[float | None]:
    return [token.logprob for token in answer.tokens]


def _assert_lined_up(answer: Generation) -> None:
    ends = accumulate(len(token.text) for token in answer.tokens)
    assert [token.offset for token in answer.tokens] == [0, *ends][:-1]
