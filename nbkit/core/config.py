"""The options of sampling, generating and loading. Each is declared here and nowhere else: see `core.options`."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nbkit.core import checks, constraints
from nbkit.core.errors import InputError
from nbkit.core.identity import ModelInfo
from nbkit.core.options import Options, derive, option, options_of, tagged
from nbkit.core.tools import MAX_TOOLS, check_choice, tool_choice, tools

MAX_TOP_LOGPROBS = 100
MAX_BEAMS = 64
MAX_STOPS = 256
MAX_STOP_CHARS = 1000
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
DETAILS = ("low", "high", "auto")
FLOAT_QUANTS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_DTYPES = {
    **dict.fromkeys(("float32", "fp32", "f32"), "float32"),
    **dict.fromkeys(("float16", "fp16", "f16"), "float16"),
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
}
# Below this, dividing float32 logits by the temperature overflows, and the result is greedy anyway.
_GREEDY_BELOW = 1e-6


class _Usual(float):
    """A default that can be told from the same number when a caller passes it. Its name is in pickles."""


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


def _early_stopping(name: str, value: object) -> object:
    if not (isinstance(value, bool) or (isinstance(value, str) and value == "never")):
        checks.refuse(name, "True, False or 'never'", value)
    return value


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


def _function(name: str, value: object) -> object:
    if not callable(value):
        checks.refuse(name, "a function from a token id to True or False", value)
    return value


def _text_or_path(name: str, value: object) -> object:
    return value if isinstance(value, os.PathLike) else checks.text(name, value)


class ModelAgain(NamedTuple):
    """How another process loads a draft model that is loaded in this one."""

    source: Any
    config: ModelConfig
    context: tuple[Any, ...]


def _draft_model(name: str, value: object) -> object:
    is_model = isinstance(getattr(value, "info", None), ModelInfo)
    if not (is_model or isinstance(value, (str, os.PathLike, ModelAgain))):
        checks.refuse(name, "a source, or a language model from nbkit.load", value)
    return value


# An option's tags select it for the tuples that follow GenerationConfig. "%config" gives it a default that %config
# sets, as every option of SamplerConfig has. A new "draw" option also needs its filter in decoding/sampler.py.
# fmt: off
@dataclass(frozen=True, kw_only=True)
class SamplerConfig(Options):
    """How the next token is picked: penalties, then temperature, then each filter in the order below.

    An option that is `None` is off. Pass the config as `config=` wherever text is generated; keywords override it.

    Examples:
        >>> careful = nbkit.SamplerConfig(temperature=0.2, top_k=10)
        >>> gen = llm.generate("Name a colour.", config=careful, top_k=5, max_tokens=2)
        >>> gen.config.temperature, gen.config.top_k
        (0.2, 5)
    """

    temperature: float | None = option(
        _Usual(0.8),
        "Higher is more random; 0 is greedy. If not given, it is 0 for `choices`, and for a `schema` run over a table.",
        bounds=(0, 1000), off=1, slider=(2, 0.05), tags=["draw"], short="-t", metavar="T",
    )
    top_k: int | None = option(
        40, "Sample from this many of the likeliest tokens; 0 is off.",
        bounds=(0,), off=0, slider=(100, 1), tags=["draw"], metavar="K",
    )
    top_p: float | None = option(
        0.95, "Sample from the fewest tokens that hold this share of the probability; 1 is off.",
        bounds=(0, 1), off=1, slider=(1, 0.01), tags=["draw"], metavar="P",
    )
    min_p: float = option(
        0.0, "Drop tokens below this share of the likeliest token's probability.",
        bounds=(0, 1), slider=(1, 0.01), tags=["draw"], metavar="P",
    )
    repetition_penalty: float = option(
        1.0, "Above 1, discourages tokens that are in the prompt or the answer.", bounds=(0.01, 100), tags=["per token"]
    )
    presence_penalty: float = option(
        0.0, "Subtracted from the logit of each token already generated.", bounds=(-100, 100), tags=["per token"]
    )
    frequency_penalty: float = option(
        0.0, "Subtracted from a token's logit for each time it was generated.", bounds=(-100, 100), tags=["per token"]
    )
    seed: int | None = option(None, "The same seed repeats a run. If unset, one is drawn.", bounds=(0, 2**64 - 1))


@dataclass(frozen=True, kw_only=True)
class GenerationConfig(SamplerConfig):
    """Everything `LLM.generate` takes besides the prompt.

    At most one of `choices`, `regex`, `schema` and `grammar` may be set. `schema` is kept as a dict, and `grammar` as
    text, so a file is read only once. `tools` are kept as a tuple of dicts in OpenAI's form, without their functions.

    Examples:
        >>> brief = nbkit.GenerationConfig(temperature=0, max_tokens=3)
        >>> len(llm.generate("Count to ten.", config=brief).tokens)
        3
    """

    max_tokens: int = option(1024, "The most tokens to generate.", bounds=(1,), tags=["%config"], short="-n")
    min_tokens: int = option(0, "Nothing stops the answer before this many tokens.", bounds=(0,), tags=["per token"])
    stop: str | int | Sequence[str | int] | None = option(
        None, "Stop at this text or token id, or at any of several.", check=_stops
    )
    system: str | None = option(None, "A system message.", tags=["template", "%config"])
    raw: bool = option(False, "Use no chat template. A model without one always runs raw.", tags=["prompt"])
    think: bool | str | None = option(
        None, "Whether to think first, even before a constraint: `True`, `False` or an effort such as `\"low\"`.",
        check=_think, tags=["template"],
    )
    template_args: Mapping[str, Any] | None = option(
        None, "Variables for the chat template.", check=_template_args, tags=["template"], hash=False
    )
    top_logprobs: int = option(
        5, "Alternatives kept for each token.", bounds=(0, MAX_TOP_LOGPROBS), off=0, tags=["score", "%config"]
    )
    accept: Callable[[int], bool] | None = option(
        None,
        "A function from a token id to whether it may be picked, end tokens included. "
        "It runs on the model's thread, and is not kept in the result.",
        check=_function, tags=["per token"], flag=False,
    )
    choices: Sequence[str] | None = option(
        None, "Answer with one of these, by default the likeliest, and give the probability of each.",
        check=constraints.choices, tags=["constraint"],
    )
    regex: str | None = option(
        None, "Match this regular expression.", check=constraints.pattern, tags=["constraint"], metavar="PATTERN"
    )
    schema: Any = option(
        None, "Answer in JSON that fits this schema: a dict, its text, a file or a pydantic class.",
        check=constraints.schema, tags=["constraint"], metavar="SCHEMA", hash=False,
    )
    grammar: str | os.PathLike[str] | None = option(
        None, "Answer in this GBNF or Lark grammar: its text, or a file.",
        check=constraints.grammar, tags=["constraint"], metavar="GRAMMAR",
    )
    tools: Sequence[Any] | None = option(
        None, f"Up to {MAX_TOOLS} tools that the model may call: functions, classes or JSON schemas. None is ever run.",
        check=tools, tags=["template"], hash=False,
    )
    tool_choice: str = option(
        "auto", "`required` or a tool's name holds the answer to a valid call; `none` allows no call.",
        check=tool_choice, metavar="CHOICE",
    )
    detail: str = option(
        "auto", "`low` reads an image whole, and `high` in tiles; `auto` is low on a CPU.",
        one_of=DETAILS, tags=["prompt"], metavar="LEVEL",
    )
    draft: bool = option(
        False, "Speculative decoding from earlier text: faster when the answer repeats the prompt.", tags=["%config"]
    )
    beams: int | None = option(
        None, "Search for the likeliest answers with this many beams, in place of sampling. 1 is greedy.",
        bounds=(1, MAX_BEAMS),
    )
    length_penalty: float = option(
        1.0, "With `beams`, an answer's score is its logprob over its length to this power. Higher favours long ones.",
        bounds=(-10, 10), tags=["search"],
    )
    early_stopping: bool | str = option(
        False,
        "With `beams`, `True` ends the search once that many answers have finished, `False` once a better one is "
        'unlikely, and `"never"` once none is possible.',
        check=_early_stopping, tags=["search"],
    )

    def __post_init__(self, names: Collection[str] | None = None) -> None:  # noqa: RUF033
        """`beams=None` over a config that searches also takes back how it searches."""
        if names is not None and "beams" in names and self.beams is None:
            declared = options_of(GenerationConfig)
            vars(self).update({name: declared[name].default for name in SEARCH_OPTIONS if name not in names})
        super().__post_init__(names)

    def _check_search(self) -> None:
        changed = changed_options(self)
        if not self.beams and (stray := changed.intersection(SEARCH_OPTIONS)):
            raise InputError(f"{min(stray)} is for beam search. Add beams, or leave it out.")
        if not self.beams:
            return
        if self.temperature != 0 and (drawn := [name for name in DRAW_OPTIONS if name in changed]):
            raise InputError(
                f"Beam search draws nothing at random, so beams and {drawn[0]} do not go together. "
                "Pass temperature=0 to search, or beams=None to sample."
            )
        if self.choices:
            raise InputError("Each of the choices is scored whole, so there is nothing to search. Leave out beams.")
        if self.draft:
            raise InputError("Beams already share each pass, so nothing is guessed for them. Leave out draft or beams.")

    def _check_together(self) -> None:
        self._check_search()
        limits = [name for name in CONSTRAINTS if getattr(self, name) is not None]
        if self.choices:
            limits += sorted(changed_options(self).intersection(PER_TOKEN_OPTIONS))
        if len(limits) > 1:
            raise InputError(f"{limits[0]} and {limits[1]} do not go together. Pass only one of them.")
        if self.min_tokens > self.max_tokens:
            raise InputError(
                f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens}). Raise max_tokens."
            )
        check_choice(self.tools, self.tool_choice)
        if self.tools and limits and self.tool_choice != "none":
            raise InputError(
                f"An answer that is held to {limits[0]} cannot call a tool. Leave out {limits[0]}, "
                "or set tool_choice to none, which only shows the tools to the model."
            )
        if self.tools and "tools" in (self.template_args or {}):
            raise InputError("tools sets the template's tools, and so does template_args. Pass only one of them.")

    @property
    def constraint(self) -> str | None:
        """Which of `choices`, `regex`, `schema` and `grammar` is set, or `None`; `tool_choice` if it demands a call.

        Examples:
            >>> nbkit.GenerationConfig(regex="yes|no").constraint
            'regex'
        """
        if self.tool_choice not in ("auto", "none"):
            return "tool_choice"
        return next((name for name in CONSTRAINTS if getattr(self, name) is not None), None)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        """The texts in `stop`.

        Examples:
            >>> nbkit.GenerationConfig(stop=["END", 2]).stop_strings
            ('END',)
        """
        return tuple(stop for stop in _listed(self.stop) if isinstance(stop, str))

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The token ids in `stop`.

        Examples:
            >>> nbkit.GenerationConfig(stop=["END", 2]).stop_ids
            (2,)
        """
        return tuple(stop for stop in _listed(self.stop) if isinstance(stop, int))


DRAW_OPTIONS = tagged(GenerationConfig, "draw")
"""They turn logits into the distribution that is drawn from, for a token or for a whole choice."""
PER_TOKEN_OPTIONS = tagged(GenerationConfig, "per token")
"""They act on single tokens, so they do not go with `choices`, which are picked whole."""
TEMPLATE_OPTIONS = tagged(GenerationConfig, "template")
"""The chat template reads them."""
PROMPT_OPTIONS = tagged(GenerationConfig, "template", "prompt")
"""They decide which tokens a prompt becomes."""
SCORE_OPTIONS = tagged(GenerationConfig, "template", "prompt", "score")
"""They apply to scoring as well as to generating."""
SEARCH_OPTIONS = tagged(GenerationConfig, "search")
"""They say how `beams` are searched."""
CONSTRAINTS = tagged(GenerationConfig, "constraint")


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Options):
    """Everything `nbkit.load` takes besides the source.

    `None` lets nbkit choose. An option that the engine cannot honour is an error.

    Examples:
        >>> small = nbkit.ModelConfig(n_ctx=512, dtype="fp32")  # for nbkit.load(source, config=small)
        >>> small.dtype
        'float32'
    """

    backend: str | None = option(
        None, "The engine. By default it follows from the source.", check=_backend, metavar="NAME"
    )
    task: str | None = option(
        None,
        "What the model is for: `generate`, `vlm`, `embed`, `transcribe`, `classify`, `detect`, `segment`, `ocr`, "
        "`embed-image` or `custom`. With no source, it loads that task's default model.",
        metavar="TASK",
    )
    quant: str | None = option(
        None, "A quantization, such as `q8_0` or `q4_k_m`. It is made once and cached.", check=_quant, metavar="QUANT"
    )
    dtype: str | None = option(None, "`float32`, `bfloat16` or `float16`.", check=_dtype, metavar="DTYPE")
    device: str | None = option(
        None, "Such as `cpu`, `cuda`, `cuda:1`, `cuda:0,1` or `mps`. By default, a GPU if there is one.",
        check=lambda _, device: str(device).lower(), metavar="DEVICE",
    )
    n_ctx: int | None = option(
        None, "Tokens of context for each sequence. By default the model's, up to 8,192.", bounds=(2, 2**24)
    )
    n_threads: int | None = option(None, "CPU threads. By default, the cores this process may use.", bounds=(1, 512))
    n_threads_batch: int | None = option(None, "CPU threads for prefill alone.", bounds=(1, 512))
    n_batch: int | None = option(
        None, "Tokens in one prefill chunk. By default 64 on a CPU, and 512 on a GPU.", bounds=(1, 8192)
    )
    n_ubatch: int | None = option(None, "Tokens that llama.cpp computes at once.", bounds=(1, 8192))
    n_seq_max: int | None = option(
        None, "Requests that run at once, each with a whole context. If unset, 16 share a context; a server gets 8.",
        bounds=(1, 64),
    )
    n_gpu_layers: int | None = option(None, "Layers that llama.cpp puts on the GPU; -1 is all.", bounds=(-1, 10_000))
    draft_model: Any = option(
        None, "A smaller model with the same tokenizer, whose guesses this one checks: a source, or a loaded model.",
        check=_draft_model, metavar="MODEL",
    )
    chat_template: str | os.PathLike[str] | None = option(
        None, "A Jinja template, or a file that holds one.", check=_text_or_path, metavar="TEMPLATE"
    )
    max_image_pixels: int | None = option(None, "The largest image that is taken; 100 million if unset.", bounds=(1,))
    projector: str | os.PathLike[str] | None = option(None, "The mmproj file that lets a GGUF model see.")
    det_model: str | os.PathLike[str] | None = option(None, "For OCR, your own ONNX model that finds text.")
    rec_model: str | os.PathLike[str] | None = option(None, "For OCR, your own ONNX model that reads text.")
    dictionary: str | os.PathLike[str] | None = option(None, "For OCR, that model's characters, one a line.")
    revision: str | None = option(None, "A branch, tag or commit on the hub.", check=_revision, metavar="REV")
    trust_remote_code: bool = option(False, "Let the model run Python code of its own.")
    check_memory: bool = option(True, "Refuse a model that seems not to fit in memory.")
    model: str | None = option(None, "Which of a server's models.", metavar="NAME")
    api_key_env: str | None = option(None, "The environment variable that holds a server's key.", metavar="NAME")
    timeout: float | None = option(
        None, "Seconds to wait for a server's next token; 300 if unset.", bounds=(0.001, 86_400), metavar="S"
    )
    cert: str | os.PathLike[str] | None = option(None, "A client certificate, for a server that asks for one.")
    cert_key: str | os.PathLike[str] | None = option(None, "The client certificate's private key.")
    ca_cert: str | os.PathLike[str] | None = option(None, "The authority that signed the server's certificate.")
    tensor_parallel_size: int | None = option(None, "GPUs that vLLM splits the model over.", bounds=(1, 1024))
    gpu_memory_utilization: float | None = option(None, "vLLM's share of each GPU's memory.", bounds=(0.001, 1))
    engine_args: Mapping[str, Any] | None = option(
        None, "Arguments that are passed on to the engine.", check=_arguments, hash=False
    )
# fmt: on


def changed_options(config: SamplerConfig) -> set[str]:
    """The options that differ from their defaults, and the temperature if it was passed at all."""
    changed = {name for name, each in options_of(type(config)).items() if getattr(config, name) != each.default}
    return changed if isinstance(config.temperature, _Usual) else changed | {"temperature"}


def is_greedy(config: SamplerConfig) -> bool:
    """Whether the likeliest token is always picked, so that the seed does not matter."""
    cold = config.temperature is not None and config.temperature < _GREEDY_BELOW
    return cold or config.top_k == 1 or config.top_p == 0


def with_temperature(config: GenerationConfig, *, greedy: bool = False) -> GenerationConfig:
    """Fix a temperature that the caller did not pass: 0 under `choices`, `beams` or `greedy`, or else the default."""
    if not isinstance(config.temperature, _Usual):
        return config
    return derive(config, temperature=0.0 if greedy or config.choices or config.beams else float(config.temperature))
