"""A server that tokenizes. Its prompts are prepared here, just as an in-process engine's are."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence

from nbkit.backends.base import Report, Request
from nbkit.backends.servers.compatible import CompatibleServer
from nbkit.backends.servers.replies import Reply
from nbkit.backends.servers.shapes import unexpected
from nbkit.decoding.prompts import PromptEncoder, ScoringPlan, attachments_of
from nbkit.decoding.transcript import Step

_METRIC = re.compile(r"^([\w:]+)(?:\{.*\})? ([-+]?(?:\d*\.?\d+(?:[eE][-+]?\d+)?|(?i:inf|nan)))$", re.MULTILINE)


class TokenizingServer(CompatibleServer):
    encoder: PromptEncoder

    def score(self, request: Request, text: str, echo: bool) -> Iterator[Step | Report]:
        if attachments_of(request.prompt, request.config):
            raise self.cannot("score a text after an image or a sound")
        plan = self.encoder.plan_scoring(text, request.prompt, request.config, echo)
        yield Report(prompt=plan.prompt, prompt_tokens=len(plan.ids), note=plan.note)
        if plan.first == 0:
            yield plan.place(Step(piece=b""), 0)
        for position, step in enumerate(self._score(plan, request), max(plan.first, 1)):
            yield plan.place(step, position)

    def tokenize(self, text: str) -> list[int]:
        return self.encoder.vocabulary.encode(text)

    def detokenize(self, ids: Sequence[int]) -> str:
        return self.encoder.decode(ids)

    def server_stats(self) -> dict[str, float]:
        """Prometheus metrics, summed over their labels, without the histograms' buckets."""
        totals: dict[str, float] = {}
        url = self._url("metrics")
        if not (metrics := _METRIC.findall(self.connection.text(url))):
            raise unexpected(url, "it has no Prometheus metrics")
        for name, value in metrics:
            if not name.endswith(("_bucket", "_created")):
                totals[name] = totals.get(name, 0) + float(value)
        return totals

    def _url(self, route: str) -> str:
        return f"{self.connection.root}/{route}"

    def _stream(self, request: Request, reply: Reply) -> Iterator[Step | Report]:
        if attachments_of(request.prompt, request.config):  # only the server knows what tokens they become
            yield from super()._stream(request, reply)
            return
        encoded = self.encoder.encode(request.prompt or "", request.config)
        yield Report(prompt=encoded.text, prompt_ids=encoded.ids, prompt_tokens=len(encoded.ids), note=encoded.note)
        room = (self.info.n_ctx or 0) - len(encoded.ids)
        yield from self._complete(encoded.ids, min(room, request.config.max_tokens), request, reply)

    @abstractmethod
    def _complete(self, ids: Sequence[int], count: int, request: Request, reply: Reply) -> Iterator[Step | Report]: ...

    @abstractmethod
    def _score(self, plan: ScoringPlan, request: Request) -> Iterator[Step]:
        """A step for each id from `plan.first` on that has another before it."""
