"""Where the time of one request went."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from nbkit.core import checks
from nbkit.core.errors import InputError
from nbkit.core.tokens import StopReason
from nbkit.results.codec import record_codec, stored_by
from nbkit.results.display import draw
from nbkit.results.saving import Result
from nbkit.results.storage import check_version

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_VERSION = 2
_DERIVED = ("prefill_speed", "decoding_speed", "real_time_factor")


@dataclass(frozen=True, kw_only=True)
class ProfilingData(Result, format="profile", version=_VERSION):
    """Where the time of one request went. Every result that a model made has one as its `profile`.

    Times are in seconds, and what is unknown is `None`. A notebook shows it as a timeline.

    Attributes:
        ttft_s: From the request to the first token, including any wait in the queue.
        load_time_s: Loading the model. It is set only on a model's first request, and is not in `total_time_s`.
        prompt_time_s: Prefill: the time spent on the prompt.
        decode_time_s: From the first token to the last.
        total_time_s: From the request to its end.
        prompt_tokens: The length of the prompt, including cached tokens.
        cached_tokens: The prompt tokens that were reused from the KV cache.
        generated_tokens: The number of tokens generated.
        guessed_tokens: How many of those were guessed right, and so took no step of their own. It is set only
            under `draft` or with a `draft_model`.
        peak_memory_bytes: The process's peak resident memory, or torch's on a GPU.
        audio_duration_s: The length of the audio, if there was any.
        stop_reason: Why the request ended.
        token_times_s: When each token came, counted from the request.

    Examples:
        >>> gen = llm.generate("One, two, three,", raw=True, max_tokens=3, temperature=0)
        >>> gen.profile.prompt_tokens, gen.profile.generated_tokens
        (6, 3)
    """

    ttft_s: float | None = None
    load_time_s: float | None = None
    prompt_time_s: float | None = None
    decode_time_s: float | None = None
    total_time_s: float | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    generated_tokens: int | None = None
    guessed_tokens: int | None = None
    peak_memory_bytes: int | None = None
    audio_duration_s: float | None = None
    stop_reason: StopReason | None = None
    token_times_s: tuple[float, ...] = field(default=(), repr=False)

    @property
    def prefill_speed(self) -> float | None:
        """Prompt tokens a second, not counting the cached ones.

        Examples:
            >>> nbkit.ProfilingData(prompt_tokens=100, cached_tokens=60, prompt_time_s=0.5).prefill_speed
            80.0
        """
        if not self.prompt_tokens or not self.prompt_time_s:
            return None
        return (self.prompt_tokens - (self.cached_tokens or 0)) / self.prompt_time_s

    @property
    def decoding_speed(self) -> float | None:
        """Generated tokens a second, after the first: `(generated_tokens - 1) / decode_time_s`.

        Examples:
            >>> nbkit.ProfilingData(generated_tokens=11, decode_time_s=0.5).decoding_speed
            20.0
        """
        if (self.generated_tokens or 0) < 2 or not self.decode_time_s:
            return None
        return ((self.generated_tokens or 0) - 1) / self.decode_time_s

    @property
    def real_time_factor(self) -> float | None:
        """Seconds of work per second of audio. Below 1 is faster than real time.

        Examples:
            >>> nbkit.ProfilingData(total_time_s=2, audio_duration_s=8).real_time_factor
            0.25
        """
        if self.total_time_s is None or not self.audio_duration_s:
            return None
        return self.total_time_s / self.audio_duration_s

    def to_dict(self) -> dict[str, Any]:
        """Every field and speed as JSON values, with the format's `version`.

        Examples:
            >>> gen = llm.generate("One, two, three,", raw=True, max_tokens=3, temperature=0)
            >>> data = gen.profile.to_dict()
            >>> data["generated_tokens"], data["stop_reason"]
            (3, 'length')
        """
        return {
            "version": _VERSION,
            **vars(self),
            **{name: getattr(self, name) for name in _DERIVED},
            "stop_reason": self.stop_reason and self.stop_reason.value,
            "token_times_s": list(self.token_times_s),
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> ProfilingData:
        """Rebuild a profile.

        Args:
            data: What `to_dict` returned. Missing fields are unknown, and the speeds are computed again.

        Examples:
            >>> nbkit.ProfilingData.from_dict({"generated_tokens": 5, "decode_time_s": 2}).decoding_speed
            2.0
        """
        check_version(data.get("version", _VERSION), _VERSION, "This profile")
        values = {name: value for name, value in data.items() if name not in ("version", *_DERIVED)}
        if unknown := values.keys() - {field.name for field in fields(cls)}:
            raise InputError(f"A profile has no {min(unknown)}. Pass what to_dict() returned.")
        if (reason := values.get("stop_reason")) is not None:
            if reason not in list(StopReason):
                checks.refuse("stop_reason", f"one of {', '.join(StopReason)}", reason)
            values["stop_reason"] = StopReason(reason)
        values["token_times_s"] = tuple(values.get("token_times_s", ()))
        return cls(**values)

    def plot(self) -> Figure:
        """A plotly figure: load, prefill and decode on a timeline, and the latency of each token.

        Examples:
            >>> gen = llm.generate("One, two, three,", raw=True, max_tokens=3, temperature=0)
            >>> [trace.name for trace in gen.profile.plot().data]
            ['timeline', 'latency']
        """
        return draw(self, "plot")


def _from_json(data: Any) -> ProfilingData:
    check_version(data.get("version", _VERSION), _VERSION, "its profile")
    if data.get("version") == 1:  # also within a file whose own version is the latest
        data = {"guessed_tokens": None, **data}
    read: ProfilingData = _FIELDS.read({key: data[key] for key in data if key not in ("version", *_DERIVED)})
    return read


_FIELDS = record_codec(ProfilingData)
stored_by(ProfilingData, lambda profile: profile.to_dict() | _FIELDS.write(profile), _from_json)
