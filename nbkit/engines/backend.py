"""The contract between nbkit and a backend. It is public, as `nbkit.plugin`, and versioned."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from nbkit.core.config import SEARCH_OPTIONS, GenerationConfig, ModelConfig
from nbkit.core.errors import InputError
from nbkit.core.identity import ModelInfo
from nbkit.core.messages import Message, Prompt, as_messages
from nbkit.core.options import derive, options_of
from nbkit.core.thinking import ReplyFormat
from nbkit.core.tokens import StopReason
from nbkit.decoding.detokenizer import Step

API_VERSION = 1
OPTIONS = frozenset(options_of(GenerationConfig)) - {"max_tokens", "stop", "detail", "draft", *SEARCH_OPTIONS}
"""The options that a backend may list as honoured. nbkit itself applies `max_tokens` and stop strings."""
LEFT_OUT = {name: None if each.optional else each.off for name, each in options_of(GenerationConfig).items()}
"""The value that each option has on a backend that does not honour it."""


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a loaded model can do. Whatever it does not declare is refused, never silently ignored.

    Attributes:
        logprobs: Tokens have logprobs. `None` until a server's replies have shown whether they do.
        entropy: Tokens have the entropy of their distribution.
        token_ids: Tokens have ids, so `stop` may hold ids.
        score: `score` works.
        tokenize: `tokenize` and `detokenize` work, and a prompt may be token ids.
        logits: Whole rows of logits are available, which branching, the sampling lab and KL divergence need.
            Only in-process engines have them.
        inside: `lens`, `attention`, `patch` and steering work, unless the model itself is refused at first use.
            Only in-process engines can have them.
        images: A message may hold images. `None` if only trying will tell.
        audio: A message may hold sound. `None` if only trying will tell.
        detail: It honours `detail`, the resolution at which images are read.
        options: The keywords of `generate` that it honours, besides `max_tokens` and `stop`, which always work.

    Examples:
        >>> llm.capabilities.score, llm.capabilities.images
        (True, False)
        >>> "regex" in llm.capabilities.options
        True
    """

    logprobs: bool | None = False
    entropy: bool = False
    token_ids: bool = False
    score: bool = False
    tokenize: bool = False
    logits: bool = False
    inside: bool = False
    images: bool | None = False
    audio: bool | None = False
    detail: bool = False
    options: frozenset[str] = frozenset()


@dataclass(frozen=True, kw_only=True)
class Request:
    """One call to a backend. nbkit makes it, and passes it to `Backend.stream` or `Backend.score`.

    Attributes:
        prompt: Text, a tuple of token ids, or chat messages. When scoring, it may be `None`.
        config: The options, after `Backend.settle`.
        when_done: Registers a quick function to call, from any thread, once no more tokens are wanted. Use it to
            wake a generator that is blocked.

    Examples:
        >>> from nbkit.plugin import Request
        >>> request = Request(prompt="Hi", config=nbkit.GenerationConfig(max_tokens=3), when_done=lambda wake: None)
        >>> request.prompt, request.config.max_tokens
        ('Hi', 3)
    """

    prompt: Prompt | None
    config: GenerationConfig
    when_done: Callable[[Callable[[], None]], None]

    @property
    def messages(self) -> list[Message]:
        """The prompt as chat messages, with the system message first. Content is text, unless it holds media.

        Examples:
            >>> from nbkit.plugin import Request
            >>> config = nbkit.GenerationConfig(system="Be brief.")
            >>> Request(prompt="Hi", config=config, when_done=lambda wake: None).messages
            [{'role': 'system', 'content': 'Be brief.'}, {'role': 'user', 'content': 'Hi'}]
        """
        if self.prompt is None or isinstance(self.prompt, tuple):
            raise InputError("This backend takes text or chat messages, not token ids.")
        return as_messages(self.prompt, self.config.system)


@dataclass(frozen=True, kw_only=True)
class Report:
    """What a backend knows of a request besides its tokens. Yield one at any point, with the fields that you know.

    Attributes:
        prompt: The prompt as the model saw it, after the chat template.
        prompt_ids: Its token ids.
        prompt_tokens: Its length in tokens.
        cached_tokens: How many of those came from the KV cache.
        generated_tokens: The answer's length in tokens, where the steps do not give it.
        prompt_time_s: The seconds that the prefill took.
        decoding_speed: Tokens per second, after the first token.
        chunked: The steps are stretches of text, so counting them would not count tokens.
        reply_format: How the text marks a thought, if not by `<think>` tags. Report it before the first step.
        choice_probs: Under `choices`, the probability of each.
        paced: `False` if the steps do not come as they are computed, so that their times give no speed.
        note: A sentence to show with the result.
        stop_reason: Why the answer ended. A report that has one ends the request.
        end_token: With `stop_reason`, the token that ended the answer.

    Examples:
        >>> from nbkit.plugin import Report, Step
        >>> def stream(self, request):
        ...     yield Report(prompt_tokens=7, cached_tokens=5)
        ...     yield Step(piece=b"Hello")
        ...     yield Report(stop_reason=nbkit.StopReason.CONTEXT)
        >>> next(stream(None, None)).cached_tokens
        5
    """

    prompt: str | None = None
    prompt_ids: list[int] | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    generated_tokens: int | None = None
    prompt_time_s: float | None = None
    decoding_speed: float | None = None
    chunked: bool | None = None
    reply_format: ReplyFormat | None = None
    choice_probs: dict[str, float] | None = None
    paced: bool | None = None
    note: str | None = None
    stop_reason: StopReason | None = None
    end_token: Step | None = None


class Backend(ABC):
    """The base class of a plugin: a loaded model that streams tokens. Only `stream` is required.

    Name the subclass in the `nbkit.backends` entry points, and `nbkit.load(source, backend=name)` makes one.

    Args:
        source: What the user passed to `nbkit.load`, as text.
        config: The options of the load.

    Attributes:
        api_version: Set it to the `API_VERSION` that the plugin was written for.
        load_options: The keywords of `nbkit.load` that it honours. Others are refused.
        capabilities: What it can do, and the keywords of `generate` that it honours.
        concurrency: How many calls of `stream` and `score` may run at once, each on a thread of nbkit's.
        info: The `ModelInfo` that results record.

    Examples:
        >>> from nbkit.plugin import Backend, Capabilities, Step
        >>> class Greeter(Backend):
        ...     api_version = 1
        ...     capabilities = Capabilities(logprobs=True)
        ...     def stream(self, request):
        ...         yield Step(piece=b"Hello", logprob=-0.1)
        >>> Greeter("my-model", nbkit.ModelConfig()).info.source
        'my-model'
    """

    api_version: ClassVar[int]
    load_options: ClassVar[Collection[str]] = ()
    capabilities = Capabilities()
    concurrency = 1

    def __init__(self, source: str, config: ModelConfig) -> None:
        self.info = ModelInfo(source=source, backend=config.backend or type(self).__name__)

    @abstractmethod
    def stream(self, request: Request) -> Iterator[Step | Report]:
        """Yield a `Step` for each token of the answer. Returning means that the model ended it.

        nbkit closes the generator early at a stop string, at `max_tokens`, or when the request is cancelled.

        Args:
            request: The prompt and the options.

        Examples:
            >>> from nbkit.plugin import Backend, Request, Step
            >>> class Echo(Backend):
            ...     def stream(self, request):
            ...         for word in request.messages[-1]["content"].split():
            ...             yield Step(piece=f" {word}".encode())
            >>> request = Request(prompt="one two", config=nbkit.GenerationConfig(), when_done=lambda wake: None)
            >>> [step.piece for step in Echo("echo", nbkit.ModelConfig()).stream(request)]
            [b' one', b' two']
        """

    def score(self, request: Request, text: str, echo: bool) -> Iterator[Step | Report]:
        """Yield a `Step`, with its logprob, for each token of a given text. Declare it with `capabilities.score`.

        Args:
            request: The prompt that comes before the text, if any, and the options.
            text: The text to score. With no prompt, its first token has no logprob.
            echo: Whether to yield the prompt's tokens first.

        Examples:
            >>> from nbkit.plugin import Backend, Step
            >>> class Uniform(Backend):
            ...     def stream(self, request): ...
            ...     def score(self, request, text, echo):
            ...         for byte in text.encode():
            ...             yield Step(piece=bytes([byte]), logprob=-5.545)
            >>> len(list(Uniform("bytes", nbkit.ModelConfig()).score(None, "fox", echo=False)))
            3
        """
        raise self.cannot("score a text")

    def tokenize(self, text: str) -> list[int]:
        """A text's token ids, with no special tokens added. Declare it with `capabilities.tokenize`.

        Args:
            text: The text to encode.

        Examples:
            >>> from nbkit.plugin import Backend
            >>> class Bytes(Backend):
            ...     def stream(self, request): ...
            ...     def tokenize(self, text):
            ...         return list(text.encode())
            >>> Bytes("bytes", nbkit.ModelConfig()).tokenize("Hi")
            [72, 105]
        """
        raise self.cannot("give token ids")

    def detokenize(self, ids: Sequence[int]) -> str:
        """The text of some token ids: the inverse of `tokenize`.

        Args:
            ids: The ids to decode.

        Examples:
            >>> from nbkit.plugin import Backend
            >>> class Bytes(Backend):
            ...     def stream(self, request): ...
            ...     def detokenize(self, ids):
            ...         return bytes(ids).decode(errors="replace")
            >>> Bytes("bytes", nbkit.ModelConfig()).detokenize([72, 105])
            'Hi'
        """
        raise self.cannot("read token ids")

    def server_stats(self) -> dict[str, float]:
        """A server's own metrics by name, for `LLM.server_stats`.

        Examples:
            >>> from nbkit.plugin import Backend
            >>> class Remote(Backend):
            ...     def stream(self, request): ...
            ...     def server_stats(self):
            ...         return {"requests_running": 2.0}
            >>> Remote("remote", nbkit.ModelConfig()).server_stats()
            {'requests_running': 2.0}
        """
        raise InputError(f"The {self.info.backend} backend has no server statistics. See a result's profile.")

    def close(self) -> None:  # noqa: B027
        """Free whatever the model holds. On a plugin, it is not called while `stream` or `score` is running.

        Examples:
            >>> from nbkit.plugin import Backend
            >>> class Heavy(Backend):
            ...     def stream(self, request): ...
            ...     def close(self):
            ...         print("Freed", self.info.source)
            >>> Heavy("my-model", nbkit.ModelConfig()).close()
            Freed my-model
        """

    def settle(self, config: GenerationConfig, asked: Collection[str]) -> GenerationConfig:
        """Fit a request's options to `capabilities.options`, before it starts. Extend it to add limits of your own.

        An option that is not listed is refused if the caller passed it, and switched off if it is only a default.

        Args:
            config: The caller's options, with the defaults.
            asked: The names of those that the caller passed.

        Returns:
            The config that the request gets, and that its result records.

        Examples:
            >>> from nbkit.plugin import Backend
            >>> class Simple(Backend):
            ...     capabilities = nbkit.Capabilities(options=frozenset({"temperature"}))
            ...     def stream(self, request): ...
            >>> asked = nbkit.GenerationConfig(temperature=0.5)
            >>> config = Simple("simple", nbkit.ModelConfig()).settle(asked, {"temperature"})
            >>> config.temperature, config.top_k
            (0.5, None)
        """
        unlisted = (OPTIONS - self.capabilities.options) | {"draft"}
        for name in sorted(unlisted.intersection(asked)):
            if getattr(config, name) != LEFT_OUT[name]:
                raise InputError(
                    f"The {self.info.backend} backend cannot honour {name} here. Leave it out, or use another backend."
                )
        if config.stop_ids and not self.capabilities.token_ids:
            raise InputError(f"The {self.info.backend} backend gives no token ids. Pass stop as text.")
        left_out = unlisted.union(SEARCH_OPTIONS) if "beams" in unlisted else unlisted
        return derive(config, **{name: LEFT_OUT[name] for name in left_out})

    def cannot(self, action: str) -> InputError:
        """The error to raise for something that this backend does not do.

        Args:
            action: The words that follow "cannot".

        Examples:
            >>> from nbkit.plugin import Backend
            >>> class Simple(Backend):
            ...     def stream(self, request): ...
            >>> print(Simple("simple", nbkit.ModelConfig()).cannot("take a system message"))
            The Simple backend cannot take a system message here. Use an in-process backend for that.
        """
        return InputError(f"The {self.info.backend} backend cannot {action} here. Use an in-process backend for that.")
