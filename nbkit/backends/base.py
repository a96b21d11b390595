"""The contract between nbkit and a backend. It is public, as `nbkit.plugin`, and versioned."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar

from nbkit.core.config import GenerationConfig, ModelConfig
from nbkit.core.errors import InputError
from nbkit.core.identity import ModelInfo
from nbkit.core.messages import Message, Prompt, as_messages
from nbkit.core.thinking import ReplyFormat
from nbkit.core.tokens import StopReason
from nbkit.decoding.transcript import Step

API_VERSION = 1
OPTIONS = frozenset(field.name for field in fields(GenerationConfig)) - {"max_tokens", "stop", "detail", "draft"}
"""What a backend may or may not honour. nbkit itself sees to `max_tokens` and to stop strings."""

_DEFAULT = GenerationConfig()
_LEFT_OUT: dict[str, Any] = {**vars(_DEFAULT), "temperature": None, "top_k": None, "top_p": None, "top_logprobs": 0}


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a loaded model can do. `options` holds the keywords of `generate` that it honours."""

    logprobs: bool | None = False
    """`None` until a server's replies have shown."""
    entropy: bool = False
    token_ids: bool = False
    """Tokens have ids, so `stop` may hold ids."""
    score: bool = False
    tokenize: bool = False
    """`tokenize` and `detokenize` work, and a prompt may be token ids."""
    logits: bool = False
    """Whole rows of logits, which branching, the sampling lab and KL need. Only in-process engines have them."""
    images: bool | None = False
    """A message's content may be a list of parts, with images. `None` if only trying will tell."""
    audio: bool | None = False
    detail: bool = False
    """It honours `detail`."""
    options: frozenset[str] = frozenset()


@dataclass(frozen=True, kw_only=True)
class Request:
    """`prompt` is text, a tuple of token ids, or chat messages. When scoring, there may be none."""

    prompt: Prompt | None
    config: GenerationConfig
    when_done: Callable[[Callable[[], None]], None]
    """Registers a quick function to call, from any thread, once no more tokens are wanted."""

    @property
    def messages(self) -> list[Message]:
        """The prompt as chat messages, with the system message first. Content is text, unless it holds media."""
        if self.prompt is None or isinstance(self.prompt, tuple):
            raise InputError("This backend takes text or chat messages, not token ids.")
        return as_messages(self.prompt, self.config.system)


@dataclass(frozen=True, kw_only=True)
class Report:
    """What a backend knows of a request besides its tokens. One with a `stop_reason` ends the request."""

    prompt: str | None = None
    prompt_ids: list[int] | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    generated_tokens: int | None = None
    prompt_time_s: float | None = None
    decoding_speed: float | None = None
    chunked: bool | None = None
    """The steps are stretches of text, so counting them would not count tokens."""
    reply_format: ReplyFormat | None = None
    """How the text marks a thought, where that is not by `<think>` tags. It comes before the first step."""
    choice_probs: dict[str, float] | None = None
    """Under `choices`, each one's probability, if the backend can tell."""
    paced: bool | None = None
    """`False` if the steps do not come as they are computed, so that their times give no speed."""
    note: str | None = None
    stop_reason: StopReason | None = None
    end_token: Step | None = None


class Backend(ABC):
    """A loaded model. nbkit calls `stream` and `score` on threads of its own, `concurrency` at a time."""

    api_version: ClassVar[int]
    """Set by a plugin, to the `API_VERSION` that it was written for."""
    load_options: ClassVar[Collection[str]] = ()
    """The keywords of `nbkit.load` that a plugin honours."""
    capabilities = Capabilities()
    concurrency = 1

    def __init__(self, source: str, config: ModelConfig) -> None:
        self.info = ModelInfo(source=source, backend=config.backend or type(self).__name__)

    @abstractmethod
    def stream(self, request: Request) -> Iterator[Step | Report]:
        """Yield a `Step` for each token. The generator is closed early if the request is cancelled or stops."""

    def score(self, request: Request, text: str, echo: bool) -> Iterator[Step | Report]:
        """Yield a `Step` for each token of `text`, and of the prompt too under `echo`."""
        raise self.cannot("score a text")

    def tokenize(self, text: str) -> list[int]:
        raise self.cannot("give token ids")

    def detokenize(self, ids: Sequence[int]) -> str:
        raise self.cannot("read token ids")

    def server_stats(self) -> dict[str, float]:
        raise InputError(f"The {self.info.backend} backend has no server statistics. See a result's profile.")

    def close(self) -> None:  # noqa: B027
        """Free whatever the model holds."""

    def settle(self, config: GenerationConfig, asked: Collection[str]) -> GenerationConfig:
        """Refuse what the caller `asked` for and cannot have, and leave out such defaults."""
        unknown = (OPTIONS - self.capabilities.options) | {"draft"}
        for name in sorted(unknown.intersection(asked)):
            if getattr(config, name) != _LEFT_OUT[name]:
                raise InputError(
                    f"The {self.info.backend} backend cannot honour {name} here. Leave it out, or use another backend."
                )
        if config.stop_ids and not self.capabilities.token_ids:
            raise InputError(f"The {self.info.backend} backend gives no token ids. Pass stop as text.")
        return replace(config, **{name: _LEFT_OUT[name] for name in unknown})

    def cannot(self, action: str) -> InputError:
        return InputError(f"The {self.info.backend} backend cannot {action} here. Use an in-process backend for that.")
