"""Where the time of one request went."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from nbkit.core import checks
from nbkit.core.errors import InputError
from nbkit.core.tokens import StopReason
from nbkit.results.storage import check_version

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_VERSION = 1
_DERIVED = ("prefill_speed", "decoding_speed", "real_time_factor")


@dataclass(frozen=True, kw_only=True)
class ProfilingData:
    """Times are in seconds, speeds in tokens a second, and unknown is `None`.

    `load_time_s` is set only on a model's first request, and is not part of `total_time_s`.
    """

    ttft_s: float | None = None
    load_time_s: float | None = None
    prompt_time_s: float | None = None
    decode_time_s: float | None = None
    total_time_s: float | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    generated_tokens: int | None = None
    peak_memory_bytes: int | None = None
    audio_duration_s: float | None = None
    stop_reason: StopReason | None = None
    token_times_s: tuple[float, ...] = field(default=(), repr=False)

    @property
    def prefill_speed(self) -> float | None:
        """Counts only the prompt tokens that were really computed."""
        if not self.prompt_tokens or not self.prompt_time_s:
            return None
        return (self.prompt_tokens - (self.cached_tokens or 0)) / self.prompt_time_s

    @property
    def decoding_speed(self) -> float | None:
        """(N − 1) / (time of the last token − time of the first)."""
        if (self.generated_tokens or 0) < 2 or not self.decode_time_s:
            return None
        return ((self.generated_tokens or 0) - 1) / self.decode_time_s

    @property
    def real_time_factor(self) -> float | None:
        if self.total_time_s is None or not self.audio_duration_s:
            return None
        return self.total_time_s / self.audio_duration_s

    def to_dict(self) -> dict[str, Any]:
        """Every field and speed as JSON values, with the format's version."""
        return {
            "version": _VERSION,
            **vars(self),
            **{name: getattr(self, name) for name in _DERIVED},
            "stop_reason": self.stop_reason and self.stop_reason.value,
            "token_times_s": list(self.token_times_s),
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> ProfilingData:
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
        """A plotly figure: load, prefill and decode on a timeline, and the latency of each token."""
        from nbkit.results.views.chart import Chart
        from nbkit.results.views.timeline import profile_bundle

        return Chart.of(profile_bundle(self))

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        from nbkit.results.views.timeline import profile_bundle

        return profile_bundle(self)
