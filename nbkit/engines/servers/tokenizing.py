"""A server that tokenizes. Its prompts are prepared here, just as an in-process engine's are."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from nbkit.core.config import CONSTRAINTS
from nbkit.core.options import derive
from nbkit.core.thinking import ReplyFormat
from nbkit.core.tokens import StopReason
from nbkit.decoding.choices import ChoiceScores, are_continuations, encoded_choices
from nbkit.decoding.detokenizer import Step
from nbkit.decoding.prompts import PromptEncoder, attachments_of
from nbkit.decoding.scoring import ScoringPlan
from nbkit.decoding.thoughts import OpenThought
from nbkit.engines.backend import Capabilities, Report, Request
from nbkit.engines.servers.compatible import CompatibleServer, route_url
from nbkit.engines.servers.connection import Connection
from nbkit.engines.servers.replies import Reply
from nbkit.engines.servers.shapes import Shape, unexpected

_METRIC = re.compile(
    r"^([\w:]+)(?:\{.*\})? ([-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|(?i:inf|nan)))$", re.MULTILINE
)
_PLACEHOLDER = "nbkit-answer"
WITH_MEDIA = "this server, in a prompt with images or sound,"


def text_in(steps: list[Step]) -> str:
    return b"".join(step.piece for step in steps).decode(errors="replace")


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

        def followed_by(steps: list[Step]) -> list[int]:
            ids = [step.id for step in steps if step.id is not None]
            return encoded.ids + (ids if len(ids) == len(steps) else self.encoder.continuation(text_in(steps)))

        room = min((self.info.n_ctx or 0) - len(encoded.ids), request.config.max_tokens)
        yield from self._reply(followed_by, encoded.format, room, request, reply)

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
        return self._complete(prompt, count, request, reply)

    def _choose(self, ids: list[int], known: ReplyFormat, request: Request) -> Iterator[Step | Report]:
        """Score each choice. The server's own grammar would pick token by token, and give no probabilities."""
        config, encoder, steps, endings = request.config, self.encoder, [], []
        end = [] if are_continuations(request.prompt or "", config, encoder, known) else self._end_token()
        for choice in encoded_choices(config, encoder, len(ids), self.info.n_ctx or 0):
            plan = ScoringPlan(ids + choice + end, len(ids), list(map(encoder.vocabulary.piece, choice + end)))
            scored = [plan.place(step, at) for at, step in enumerate(self.score_ids(plan, request), plan.first)]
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
        free = derive(request.config, **dict.fromkeys(CONSTRAINTS))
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
