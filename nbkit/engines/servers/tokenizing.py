"""A server that tokenizes. Its prompts are prepared here, just as an in-process engine's are."""

from __future__ import annotations

import os
import re
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from nbkit.core.config import CONSTRAINTS
from nbkit.core.options import derive
from nbkit.core.thinking import ReplyFormat
from nbkit.core.tokens import StopReason
from nbkit.decoding.choices import ChoiceScores, are_continuations, encoded_choices, is_as_given, spaced
from nbkit.decoding.detokenizer import Step
from nbkit.decoding.prompts import PromptEncoder, attachments_of
from nbkit.decoding.scoring import ScoringPlan
from nbkit.decoding.thoughts import OpenThought
from nbkit.engines.backend import Capabilities, Report, Request
from nbkit.engines.servers.compatible import CompatibleServer, route_url
from nbkit.engines.servers.connection import Connection
from nbkit.engines.servers.held_calls import held_calls
from nbkit.engines.servers.replies import Reply, text_in
from nbkit.engines.servers.shapes import Shape, unexpected

_METRIC = re.compile(
    r"^([\w:]+)(?:\{.*\})? ([-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|(?i:inf|nan)))$", re.MULTILINE
)
_PLACEHOLDER = "nbkit-answer"
WITH_MEDIA = "this server, in a prompt with images or sound,"


class RemoteVocabulary:
    """A tokenizer behind a server's `/tokenize` and `/detokenize`, which list no end tokens or special tokens."""

    end_ids = frozenset[int]()
    text_field: str
    """The server's name for the text, in both routes."""

    def __init__(self, connection: Connection, model: str) -> None:
        self._connection, self._model = connection, model

    def special_ids(self) -> frozenset[int]:
        return frozenset()

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._post("detokenize", {self.text_field: str}, tokens=list(ids))[self.text_field])

    def _post(self, route: str, shape: Shape, **body: object) -> Any:
        return self._connection.call(f"{self._connection.root}/{route}", {"model": self._model, **body}, shape=shape)


class TokenizingServer(CompatibleServer):
    capabilities = Capabilities(logprobs=True, token_ids=True, score=True, tokenize=True, images=None, audio=None)
    encoder: PromptEncoder

    def stream(self, request: Request) -> Iterator[Step | Report]:
        """Choices are sent with the template's space before an answer, and come back without it."""
        config = request.config
        if not (config.choices and (space := self.encoder.space_before_answer(request.prompt or "", config))):
            yield from super().stream(request)
            return
        sent = derive(config, choices=spaced(config.choices, space), max_tokens=config.max_tokens + 1)
        for event in (events := super().stream(replace(request, config=sent))):
            if isinstance(event, Step):
                rest = list(events)
                own = is_as_given([each for each in (event, *rest) if isinstance(each, Step)], config)
                yield from (event if own else replace(event, piece=event.piece.removeprefix(space.encode())), *rest)
            elif event.choice_probs:
                yield replace(event, choice_probs=dict(zip(config.choices, event.choice_probs.values(), strict=True)))
            else:
                yield event

    def score(self, request: Request, text: str, echo: bool) -> Iterator[Step | Report]:
        if attachments_of(request.prompt, request.config):
            raise self.cannot("score a text after an image or a sound")
        plan = self.encoder.plan_scoring(text, request.prompt, request.config, echo)
        yield Report(prompt=plan.prompt, prompt_tokens=len(plan.ids), note=plan.note)
        if plan.first == 0:
            yield plan.place(Step(piece=b""), 0)
        for position, step in enumerate(self.score_ids(plan, request), max(plan.first, 1)):
            yield plan.place(step, position)

    def tokenize(self, text: str) -> list[int]:
        return self.encoder.vocabulary.encode(text)

    def detokenize(self, ids: Sequence[int]) -> str:
        return self.encoder.decode(ids)

    def server_stats(self) -> dict[str, float]:
        """Prometheus metrics, summed over their labels, without the histograms' buckets."""
        totals: dict[str, float] = {}
        url = route_url(self.connection, self.entry, "metrics")
        if not (metrics := _METRIC.findall(self.connection.read(url).decode(errors="replace"))):
            raise unexpected(url, "it has no Prometheus metrics")
        for name, value in metrics:
            if not name.endswith(("_bucket", "_created")):
                totals[name] = totals.get(name, 0) + float(value)
        return totals

    def _require_plain_text(self, request: Request) -> None:
        """Its encoder keeps data apart from control tokens."""

    def _stream(self, request: Request, reply: Reply) -> Iterator[Step | Report]:
        if attachments_of(request.prompt, request.config):  # only the server knows what tokens they become
            yield from super()._stream(request, reply)
            return
        encoded = self.encoder.encode(request.prompt or "", request.config)
        yield Report(prompt=encoded.text, prompt_ids=encoded.ids, prompt_tokens=len(encoded.ids), note=encoded.note)
        room = min((self.info.n_ctx or 0) - len(encoded.ids), request.config.max_tokens)
        yield from self._reply(partial(self._followed, encoded.ids), encoded.format, room, request, reply)

    def _reply(
        self, prompt: Callable[[list[Step]], Any], known: ReplyFormat, room: int, request: Request, reply: Reply
    ) -> Iterator[Step | Report]:
        """`prompt` gives what to send, with these steps after it. A constraint after a thought takes two requests."""
        yield Report(reply_format=known)
        config, reply.format = request.config, known
        if not (config.constraint and known.begins == "thought"):
            yield from self._answer(prompt([]), room, request, reply)
            return
        steps: list[Step] = []
        for event in self._thought(prompt([]), known, room, request):
            steps += [event] if isinstance(event, Step) else []
            yield event
        if len(steps) >= room:
            yield Report(stop_reason=StopReason.LENGTH if room == config.max_tokens else StopReason.CONTEXT)
            return
        rest = Reply(derive(config, max_tokens=config.max_tokens - len(steps), min_tokens=0), self.info.n_ctx, known)
        rest.without_logprobs = reply.without_logprobs
        for event in self._answer(prompt(steps), room - len(steps), request, rest):
            ends = isinstance(event, Report) and event.stop_reason  # its figures are those of this request alone
            yield Report(stop_reason=ends, end_token=getattr(event, "end_token", None)) if ends else event

    def _answer(self, prompt: Any, count: int, request: Request, reply: Reply) -> Iterator[Step | Report]:
        if request.config.choices and isinstance(prompt, list):
            return self._choose(prompt, reply.format or ReplyFormat(), request)
        if request.config.constraint == "tool_choice":
            if not isinstance(prompt, list):
                raise self.cannot("honour tool_choice after an image or a sound")
            return self._call(prompt, count, request, reply)
        return self._complete(prompt, count, request, reply)

    def _call(self, ids: list[int], count: int, request: Request, reply: Reply) -> Iterator[Step | Report]:
        """One valid call. Its markers are scored, and where they hold the name, they are picked as choices are."""
        config = request.config
        calls = held_calls(self.encoder.call_format(config), config, ids)
        heads = [self.encoder.continuation(call.head) if call.head else [] for call in calls]
        shared = list(os.path.commonprefix(heads))  # noqa: RUF071
        steps, call = [replace(step, forced=True) for step in self._scored(ids, shared, request)], calls[0]
        if len(calls) > 1:
            rests = []
            for head in heads:
                rests.append(self._scored(ids + shared, head[len(shared) :], request))
                yield Report()  # a cancelled request stops here
            picked, _ = ChoiceScores(
                derive(config, choices=[each.head for each in calls]), rests, [[] for _ in rests]
            ).pick()
            steps += picked
            call = next(each for each, head in zip(calls, heads, strict=True) if head == [step.id for step in steps])
        yield from steps
        limit = StopReason.LENGTH if count == reply.max_tokens else StopReason.CONTEXT
        if len(steps) >= count:
            yield Report(stop_reason=limit)
            return
        room = count - len(steps)
        held = derive(config, tools=None, tool_choice="auto", schema=call.schema, max_tokens=room, min_tokens=0)
        arguments = Reply(held, self.info.n_ctx, reply.format)
        arguments.without_logprobs = reply.without_logprobs
        for event in self._complete(self._followed(ids, steps), room, replace(request, config=held), arguments):
            if isinstance(event, Step):
                steps.append(event)
            elif event.stop_reason == StopReason.EOS:
                break
            ended = isinstance(event, Report) and event.stop_reason  # its figures are those of this request alone
            yield Report(stop_reason=limit) if ended else event
        tail = self.encoder.continuation(call.tail) if call.tail else []
        if len(ids) + len(steps) + len(tail) >= (self.info.n_ctx or 0):
            yield Report(stop_reason=StopReason.CONTEXT)
        yield from (replace(step, forced=True) for step in self._scored(self._followed(ids, steps), tail, request))

    def _scored(self, ids: list[int], more: list[int], request: Request) -> list[Step]:
        plan = ScoringPlan(ids + more, len(ids), list(map(self.encoder.vocabulary.piece, more)))
        return (
            [plan.place(step, at) for at, step in enumerate(self.score_ids(plan, request), plan.first)] if more else []
        )

    def _followed(self, ids: list[int], steps: list[Step]) -> list[int]:
        known = [step.id for step in steps if step.id is not None]
        return ids + (known if len(known) == len(steps) else self.encoder.continuation(text_in(steps)))

    def _choose(self, ids: list[int], known: ReplyFormat, request: Request) -> Iterator[Step | Report]:
        """Score each choice. The server's own grammar would pick token by token, and give no probabilities."""
        config, encoder, steps, endings = request.config, self.encoder, [], []
        end = [] if are_continuations(request.prompt or "", config, encoder, known) else self._end_token()
        for choice in encoded_choices(config, encoder, len(ids), self.info.n_ctx or 0):
            scored = self._scored(ids, choice + end, request)
            steps.append(scored[: len(choice)])
            endings.append(scored[len(choice) :])
            yield Report()  # a cancelled request stops here
        scores = ChoiceScores(config, steps, endings)
        picked, ending = scores.pick()
        yield Report(choice_probs=scores.probs, paced=False)
        yield from picked
        yield Report(stop_reason=StopReason.EOS, end_token=ending)

    def _end_token(self) -> list[int]:
        """A server lists no end tokens, so this is the one with which its template ends the assistant's turn."""
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _PLACEHOLDER}]
        _, found, after = self.encoder.template.trial(turns, False, {}).rpartition(_PLACEHOLDER)
        written = after.strip() if found else ""
        return self.encoder.continuation(written or self.encoder.vocabulary.special_tokens.get("eos_token", ""))[:1]

    def _thought(self, prompt: Any, known: ReplyFormat, room: int, request: Request) -> Iterator[Step | Report]:
        """A reply with no constraint, as far as where its answer would begin."""
        free = derive(request.config, **dict.fromkeys(CONSTRAINTS), tool_choice="auto")
        reply, thought = Reply(free, self.info.n_ctx, known), OpenThought(known, self.encoder.continuation)
        reply.without_logprobs = self.logprob_check.ruled_out(self._stages(free))
        with closing(self._complete(prompt, room, replace(request, config=free), reply)) as events:
            for event in events:
                if isinstance(event, Step):
                    if (kept := thought.within(event.piece)) != event.piece:
                        event = Step(piece=kept, forced=True)
                    thought.take(kept)
                yield event
                if thought.owed is not None:
                    break
        for token in self.encoder.continuation(thought.owed or ""):
            yield Step(id=token, piece=self.encoder.vocabulary.piece(token), forced=True)

    @abstractmethod
    def _complete(self, ids: Sequence[int], count: int, request: Request, reply: Reply) -> Generator[Step | Report]: ...

    @abstractmethod
    def score_ids(self, plan: ScoringPlan, request: Request) -> Iterator[Step]:
        """A step for each id from `plan.first` on that has another before it."""
