"""Frozen, validated settings for sampling, generating and loading."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

from nbkit.core import checks, constraints
from nbkit.core.errors import InputError, did_you_mean

MAX_TOP_LOGPROBS = 100
MAX_STOPS = 256
MAX_STOP_CHARS = 1000
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
TEMPLATE_OPTIONS = ("system", "think", "template_args")
DETAILS = ("low", "high", "auto")

# A choice is picked whole, so what acts on single tokens has no part in it.
_NOT_WITH_CHOICES = {"accept", "min_tokens", "repetition_penalty", "presence_penalty", "frequency_penalty"}
_DTYPES = {
    **dict.fromkeys(("float32", "fp32", "f32"), "float32"),
    **dict.fromkeys(("float16", "fp16", "f16"), "float16"),
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
}
FLOAT_QUANTS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


class _Usual(float):
    """A default that can be told from the same number when a caller passes it."""


class Validated:
    def _check(self, name: str, check: Callable[..., object], *limits: float) -> None:
        object.__setattr__(self, name, check(name, getattr(self, name), *limits))

    def _check_if_set(self, name: str, check: Callable[..., object], *limits: float) -> None:
        if getattr(self, name) is not None:
            self._check(name, check, *limits)


@dataclass(frozen=True, kw_only=True)
class SamplerConfig(Validated):
    """How the next token is picked: penalties, then temperature, top-k, top-p and min-p. `None` is off.

    Unless a temperature is passed, `choices`, `evaluate` and a schema in `map` give the likeliest answer.
    """

    temperature: float | None = _Usual(0.8)
    top_k: int | None = 40
    top_p: float | None = 0.95
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        if passes_temperature(self):
            self._check_if_set("temperature", checks.real, 0, 1000)
        self._check_if_set("top_k", checks.whole, 0)
        self._check_if_set("top_p", checks.real, 0, 1)
        self._check("min_p", checks.real, 0, 1)
        self._check("repetition_penalty", checks.real, 0.01, 100)
        self._check("presence_penalty", checks.real, -100, 100)
        self._check("frequency_penalty", checks.real, -100, 100)
        self._check_if_set("seed", checks.whole, 0, 2**64 - 1)


@dataclass(frozen=True, kw_only=True)
class GenerationConfig(SamplerConfig):
    """Everything `LLM.generate` takes besides the prompt. `schema` is kept as a dict, and `grammar` as text."""

    max_tokens: int = 1024
    min_tokens: int = 0
    stop: str | int | Sequence[str | int] | None = None
    system: str | None = None
    raw: bool = False
    think: bool | str | None = None
    template_args: Mapping[str, Any] | None = field(default=None, hash=False)
    top_logprobs: int = 5
    accept: Callable[[int], bool] | None = None
    choices: Sequence[str] | None = None
    regex: str | None = None
    schema: Any = field(default=None, hash=False)
    grammar: str | os.PathLike[str] | None = None
    detail: str = "auto"
    draft: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("max_tokens", checks.whole, 1)
        self._check("min_tokens", checks.whole, 0)
        self._check_if_set("stop", _stops)
        self._check_if_set("system", checks.text)
        self._check("raw", checks.flag)
        self._check("draft", checks.flag)
        self._check_if_set("think", _think)
        self._check_if_set("template_args", _template_args)
        self._check("top_logprobs", checks.whole, 0, MAX_TOP_LOGPROBS)
        if self.accept is not None and not callable(self.accept):
            checks.refuse("accept", "a function from a token id to True or False", self.accept)
        self._check_if_set("choices", constraints.choices)
        self._check_if_set("regex", constraints.pattern)
        self._check_if_set("schema", constraints.schema)
        self._check_if_set("grammar", constraints.grammar)
        if not isinstance(self.detail, str) or self.detail not in DETAILS:
            checks.refuse("detail", "low, high or auto", self.detail)
        limits = [name for name in constraints.CONSTRAINTS if getattr(self, name) is not None]
        if self.choices:
            limits += changed_options(self) & _NOT_WITH_CHOICES
        if len(limits) > 1:
            raise InputError(f"{limits[0]} and {limits[1]} do not go together. Pass only one of them.")
        if self.min_tokens > self.max_tokens:
            raise InputError(
                f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens}). Raise max_tokens."
            )

    @property
    def constraint(self) -> str | None:
        """Which of `choices`, `regex`, `schema` and `grammar` is set."""
        return next((name for name in constraints.CONSTRAINTS if getattr(self, name) is not None), None)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return tuple(stop for stop in _listed(self.stop) if isinstance(stop, str))

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return tuple(stop for stop in _listed(self.stop) if isinstance(stop, int))


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Validated):
    """Everything `nbkit.load` takes besides the source. `None` lets nbkit choose."""

    backend: str | None = None
    task: str | None = None
    quant: str | None = None
    dtype: str | None = None
    device: str | None = None
    n_ctx: int | None = None
    n_threads: int | None = None
    n_threads_batch: int | None = None
    n_batch: int | None = None
    n_ubatch: int | None = None
    n_seq_max: int | None = None
    n_gpu_layers: int | None = None
    chat_template: str | os.PathLike[str] | None = None
    max_image_pixels: int | None = None
    projector: str | os.PathLike[str] | None = None
    det_model: str | os.PathLike[str] | None = None
    rec_model: str | os.PathLike[str] | None = None
    dictionary: str | os.PathLike[str] | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    check_memory: bool = True
    model: str | None = None
    api_key_env: str | None = None
    timeout: float | None = None
    cert: str | os.PathLike[str] | None = None
    cert_key: str | os.PathLike[str] | None = None
    ca_cert: str | os.PathLike[str] | None = None
    tensor_parallel_size: int | None = None
    gpu_memory_utilization: float | None = None
    engine_args: Mapping[str, Any] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        self._check_if_set("backend", _backend)
        self._check_if_set("task", checks.text)
        self._check_if_set("quant", _quant)
        self._check_if_set("dtype", _dtype)
        self._check_if_set("device", lambda _, device: str(device).lower())
        self._check_if_set("n_ctx", checks.whole, 2, 2**24)
        self._check_if_set("n_threads", checks.whole, 1, 512)
        self._check_if_set("n_threads_batch", checks.whole, 1, 512)
        self._check_if_set("n_batch", checks.whole, 1, 8192)
        self._check_if_set("n_ubatch", checks.whole, 1, 8192)
        self._check_if_set("n_seq_max", checks.whole, 1, 64)
        self._check_if_set("n_gpu_layers", checks.whole, -1, 10_000)
        if not isinstance(self.chat_template, os.PathLike):
            self._check_if_set("chat_template", checks.text)
        self._check_if_set("max_image_pixels", checks.whole, 1)
        self._check_if_set("revision", _revision)
        self._check("trust_remote_code", checks.flag)
        self._check("check_memory", checks.flag)
        self._check_if_set("model", checks.text)
        self._check_if_set("api_key_env", checks.text)
        self._check_if_set("timeout", checks.real, 0.001, 86_400)
        self._check_if_set("tensor_parallel_size", checks.whole, 1, 1024)
        self._check_if_set("gpu_memory_utilization", checks.real, 0.001, 1)
        self._check_if_set("engine_args", _arguments)


Config = TypeVar("Config", bound=Validated)


def build(kind: type[Config], base: object, options: Mapping[str, Any]) -> Config:
    """A config from `base` (a config or `None`), with `options` laid over it."""
    names = [each.name for each in fields(kind)]  # type: ignore[arg-type]
    for name in options:
        if name not in names:
            hint = did_you_mean(name, names) or f" The options are {', '.join(names)}."
            raise InputError(f"There is no option called {name}.{hint}")
    if base is not None and not (isinstance(base, Validated) and issubclass(kind, type(base))):
        checks.refuse("config", f"a {kind.__name__}", base)
    return kind(**{**(vars(base) if base else {}), **options})


def changed_options(config: SamplerConfig) -> set[str]:
    changed = {each.name for each in fields(config) if getattr(config, each.name) != each.default}
    return changed | {"temperature"} if passes_temperature(config) else changed


def passes_temperature(config: SamplerConfig) -> bool:
    return not isinstance(config.temperature, _Usual)


def with_temperature(config: GenerationConfig, *, greedy: bool = False) -> GenerationConfig:
    """Settles a temperature that the caller did not pass: 0 under `choices` or `greedy`, or else the usual one."""
    if not isinstance(config.temperature, _Usual):
        return config
    return replace(config, temperature=0 if greedy or config.choices else float(config.temperature))


def _listed(stop: object) -> tuple[object, ...]:
    if stop is None:
        return ()
    return tuple(stop) if isinstance(stop, (list, tuple, set, frozenset)) else (stop,)


def _stops(name: str, value: object) -> tuple[str | int, ...]:
    stops = _listed(value)
    if len(stops) > MAX_STOPS:
        raise InputError(f"{name} has {len(stops):,} entries, and the limit is {MAX_STOPS}.")
    for stop in stops:
        if isinstance(stop, str) and not 0 < len(stop) <= MAX_STOP_CHARS:
            checks.refuse(f"A {name} string", f"1 to {MAX_STOP_CHARS:,} characters long", stop)
    return tuple(
        checks.text(name, stop) if isinstance(stop, str) else checks.whole(f"A {name} token id", stop, 0)
        for stop in stops
    )


def _think(name: str, value: object) -> bool | str:
    if not (isinstance(value, bool) or (isinstance(value, str) and value.lower() in EFFORTS)):
        checks.refuse(name, f"True, False or an effort ({', '.join(EFFORTS)})", value)
    return value if isinstance(value, bool) else value.lower()


def _template_args(name: str, value: object) -> dict[str, Any] | None:
    arguments = checks.json_object(name, value)
    if taken := arguments.keys() & {"messages", "add_generation_prompt"}:
        raise InputError(f"nbkit sets the template's {min(taken)} from the prompt. Leave it out of {name}.")
    return arguments or None


def _revision(name: str, value: object) -> str:
    if not re.fullmatch(r"\w[\w./-]{0,199}", revision := checks.text(name, value)) or ".." in revision:
        checks.refuse(name, "a branch, tag or commit", value)
    return revision


def _arguments(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        checks.refuse(name, "a dict of names and values", value)
    return dict(value)


def _backend(name: str, value: object) -> str:
    return checks.text(name, value).lower().replace("-", "_").replace(".", "_")


def _quant(name: str, value: object) -> str:
    quant = checks.text(name, value).lower()
    return FLOAT_QUANTS[_DTYPES[quant]] if quant in _DTYPES else quant


def _dtype(name: str, value: object) -> str:
    dtype = _DTYPES.get(str(value).lower().removeprefix("torch."))
    if dtype is None:
        checks.refuse(name, "float32, bfloat16 or float16", value)
    return dtype
