"""The `mindie` backend: Huawei MindIE's server. Written from its 3.0 source, and not yet run against it.

Only the routes named here are ever called, because `GET /stopService` shuts the server down.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import ClassVar

from nbkit.core import checks
from nbkit.core.config import GenerationConfig, ModelConfig
from nbkit.core.errors import InputError
from nbkit.core.messages import text_of
from nbkit.decoding.detokenizer import Step
from nbkit.decoding.prompts import require_room
from nbkit.engines.backend import Capabilities, Report, Request
from nbkit.engines.servers import raw_logprobs
from nbkit.engines.servers.compatible import CompatibleServer
from nbkit.engines.servers.connection import MissingRouteError
from nbkit.engines.servers.fields import OPENAI, Field, Fields
from nbkit.engines.servers.replies import Reply
from nbkit.engines.servers.shapes import unexpected

_METRICS = {"result": [{"metric": [{"__name__": str}], "value": (str, float)}]}


class MindIE(CompatibleServer):
    fields: ClassVar[Fields] = {
        **OPENAI,
        "top_k": Field("top_k", off=-1),
        "repetition_penalty": Field("repetition_penalty"),
        "think": Field("chat_template_kwargs", lambda think: {"enable_thinking": think}),
    }
    capabilities = Capabilities(logprobs=True, images=None)
    logprob_rule = raw_logprobs.MINDIE

    def settle(self, config: GenerationConfig, asked: Collection[str]) -> GenerationConfig:
        checks.whole("On MindIE, top_logprobs", config.top_logprobs, 0, 5 if config.raw else 20)
        checks.whole("On MindIE, seed", config.seed or 0, 0, 2**63 - 1)
        checks.real("On MindIE, repetition_penalty", config.repetition_penalty, 0, 2)
        checks.real("On MindIE, presence_penalty", config.presence_penalty, -2, 2)
        checks.real("On MindIE, frequency_penalty", config.frequency_penalty, -2, 2)
        checks.flag("On MindIE, think", config.think or False)
        return super().settle(config, asked)

    def server_stats(self) -> dict[str, float]:
        url = f"{self._management or self.connection.root}/metrics-json"
        try:
            results = self.connection.call(url, shape=_METRICS)["result"]
        except MissingRouteError:
            raise InputError(
                "MindIE keeps its statistics on its management port, usually 1026. "
                "Load the model with engine_args={'management_url': ...}."
            ) from None
        try:
            return {each["metric"][0]["__name__"]: float(each["value"]) for each in results if each["value"]}
        except (IndexError, ValueError):
            raise unexpected(url, "a metric has no name, or its value is not a number") from None

    def _context_length(self, config: ModelConfig) -> int | None:
        """Only the management port tells. Without it, `n_ctx` stands for the server's `maxSeqLen`."""
        self._management = str(self.extra.pop("management_url", "")).rstrip("/")
        if not self._management:
            return config.n_ctx
        return int(self.connection.call(f"{self._management}/v1/config", shape={"maxSeqLen": int})["maxSeqLen"])

    def _stream(self, request: Request, reply: Reply) -> Iterator[Step | Report]:
        if self.info.n_ctx:
            text = "".join(text_of(message["content"]) for message in request.messages)
            url, body = f"{self.connection.api}/tokenizer", {"inputs": text, "do_decode": False}
            counted = self.connection.call(url, body, request, shape={"token_number": int})
            require_room(counted["token_number"], self.info.n_ctx)
        yield from super()._stream(request, reply)
