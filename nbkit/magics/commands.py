"""Each magic's options. Parsing, help and Tab completion all come from these tables."""

from __future__ import annotations

import json
import keyword
import re

from nbkit.core import checks
from nbkit.core.config import DETAILS, EFFORTS, GenerationConfig
from nbkit.core.errors import InputError
from nbkit.magics.arguments import Command, Option
from nbkit.models.occluding import GRID, MAX_CELLS_A_SIDE
from nbkit.results.views.formats import FORMATS
from nbkit.results.views.scales import SCALES

_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_DEFAULT = GenerationConfig()


def variable_name(name: str) -> str:
    if not name.isidentifier() or keyword.iskeyword(name):
        raise InputError(f"{name!r} cannot be a variable's name. Use letters, digits and underscores.")
    return name


def _pair(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    try:
        return key, json.loads(_PYTHON_WORDS.get(value, value)) if equals else True
    except ValueError:
        return key, value


def _unescaped(text: str) -> str:
    return re.sub(r"\\([ntr\\])", lambda match: _ESCAPES[match[1]], text)


def _grid(text: str) -> tuple[int, int]:
    if not (sides := re.fullmatch(r"(\d{1,9})(?:x(\d{1,9}))?", text)):
        checks.refuse("--occlusion's grid", "the cells a side, such as 6, or rows and columns, such as 3x5", text)
    rows, columns = (
        checks.whole("--occlusion's grid", int(side), 1, MAX_CELLS_A_SIDE) for side in (sides[1], sides[2] or sides[1])
    )
    return rows, columns


_PROMPTING = [
    Option(("--system",), "A system message.", "TEXT", variable=True),
    Option(("--raw",), "Use no chat template."),
    Option(("--think",), "Think first, even before a constraint. An effort may follow: --think low.", choices=EFFORTS),
    Option(("--no-think",), "Switch thinking off.", key="think", value=False),
    Option(
        ("--template-arg",),
        "A variable of the chat template; repeatable.",
        "KEY=VALUE",
        _pair,
        key="template_args",
        pairs=True,
    ),
    Option(("--literal",), "Fill nothing in: send {{name}} as typed."),
]
_SEEING = [
    Option(
        ("--image",),
        "An image or video before the text: a variable, file or URL; repeatable.",
        "IMAGE",
        key="images",
        repeats=True,
    ),
    Option(
        ("--detail",), "low reads an image whole, and high in tiles; auto is low on a CPU.", "LEVEL", choices=DETAILS
    ),
]
_SHOWING = [
    Option(("--by",), "Tint by probability (the default), entropy or rank.", "WHAT", choices=tuple(SCALES)),
    Option(("--top-logprobs",), f"Alternatives kept for each token ({_DEFAULT.top_logprobs}).", "N", int),
    Option(("--profile",), "Chart where the time went."),
    Option(("--no-profile",), "Leave the chart out, whatever %config says.", key="profile", value=False),
]
_FILLING = """
    MODEL is a variable or a source; without it the current model is used, or else the default one.
    The body is literal text, in which only {{name}}, {{name.attr}} and {{name["key"]}} are filled in.
    A variable that holds an image puts the image at that place.
"""

GENERATE = Command(
    "%%generate",
    "[MODEL] [options]",
    "    Stream a model's answer to the cell's text, tinted by how sure it was of each token.\n"
    + _FILLING
    + "    The result is also in _gen. To change a default: %config NbkitMagics.temperature = 0",
    [
        Option(("-o", "--output"), "Store the Generation in this variable.", "NAME", variable_name),
        Option(("-n", "--max-tokens"), f"The most tokens to generate ({_DEFAULT.max_tokens}).", "N", int),
        Option(("--min-tokens",), "Do not stop before this many tokens.", "N", int),
        Option(("-t", "--temperature"), f"0 is greedy ({_DEFAULT.temperature}).", "T", float),
        Option(("--top-k",), f"Sample from the K likeliest tokens; 0 is off ({_DEFAULT.top_k}).", "K", int),
        Option(("--top-p",), f"Sample from the top P of the probability ({_DEFAULT.top_p}).", "P", float),
        Option(("--min-p",), "Drop tokens below P times the likeliest.", "P", float),
        Option(("--repetition-penalty",), "Above 1, discourages tokens in the prompt or answer.", "X", float),
        Option(("--presence-penalty",), "Subtracted from the logits of tokens already generated.", "X", float),
        Option(("--frequency-penalty",), "The same, for each time they were generated.", "X", float),
        Option(("--seed",), "Repeat a run. Without it, a seed is drawn and shown.", "N", int),
        Option(
            ("--stop",),
            r"Stop at this text; repeatable; \n is a newline.",
            "TEXT",
            _unescaped,
            repeats=True,
            variable=True,
        ),
        Option(("--draft",), "Guess tokens from earlier text: faster when the answer repeats the prompt."),
        *_PROMPTING,
        *_SEEING,
        Option(
            ("--occlusion",),
            f"Map where in the cell's first image the answer came from. A grid may follow: 6, or 3x5 ({GRID}).",
            parse=_grid,
            value=GRID,
            optional=r"[-+]?\d[\d.,x*\N{MULTIPLICATION SIGN}]*",
        ),
        Option(
            ("--choices",),
            "Answer with the likeliest of these, or of a variable's items, and chart their probabilities.",
            "A B ...",
            many=True,
            variable=True,
        ),
        Option(("--regex",), "Answer in this pattern, or in a variable's.", "PATTERN", variable=True),
        Option(("--schema",), "Answer in JSON: a variable, a file or the schema itself.", "SCHEMA"),
        Option(("--grammar",), "Answer in GBNF or Lark: a variable, a file or the grammar itself.", "GRAMMAR"),
        Option(("--chat",), "Carry on the conversation in this variable.", "NAME", variable_name),
        Option(("--explore",), "Add the explorer, to branch on any token."),
        Option(("--over",), "Run the body on every row of this DataFrame, filling in {{column}}.", "FRAME"),
        Option(("--checkpoint",), "With --over: keep finished rows in this file, and resume from it.", "FILE"),
        Option(("--imagine",), "When unsure of an image, imagine solved examples first (SIMIT)."),
        Option(("--imagine-with",), "The same, with a SIMITConfig or SIMIT: a variable or a saved file.", "CONFIG"),
        Option(("-f", "--format"), f"{', '.join(FORMATS)}. code makes a new cell.", "FORMAT", choices=FORMATS),
        *_SHOWING,
    ],
)

SCORE = Command(
    "%%score",
    "[MODEL] [options]",
    "    Tint the cell's own text by how likely a model finds each token.\n"
    + _FILLING
    + "    The result is also in _scores.",
    [
        Option(("-o", "--output"), "Store the Scores in this variable.", "NAME", variable_name),
        Option(("--prompt",), "Score the text as the answer to this prompt.", "TEXT", variable=True),
        Option(("--echo",), "Score the prompt too."),
        *_PROMPTING,
        *_SEEING,
        *_SHOWING,
    ],
)

COMPARE = Command(
    "%%compare",
    "A B ... [options]",
    """
    Force the same tokens through several models, and show where they differ from the first.

    Each is a variable or a source. The body is a prompt, and the first model's greedy answer is what is forced.
    The result is also in _comparison.
    """,
    [
        Option(("-o", "--output"), "Store the Comparison in this variable.", "NAME", variable_name),
        Option(("--text",), "The body is the text to force, not a prompt."),
        *(GENERATE.flags[flag] for flag in ("--temperature", "--seed", "--stop")),
        Option(("-n", "--max-tokens"), "The most tokens to generate (128).", "N", int),
        *_PROMPTING,
        *_SEEING,
    ],
    most_positionals=16,
)

MODEL = Command(
    "%model",
    "[SOURCE] [options]",
    """
    Load a model and make it the current one. Running the line again reuses the model.

    SOURCE is a hub id, repo:Q4_K_M, a folder, a .gguf file, a server's URL, or a variable that holds one or a model.
    Options with no SOURCE change the current model: %model --quant q8_0 moves it to the engine that has q8_0.
    Alone, %model lists the loaded models and the engines that are installed.
    """,
    [
        Option(("--backend",), "The engine; by default it follows from the source.", "NAME"),
        Option(("--task",), "What the model is for; alone, that task's default model.", "TASK"),
        Option(("--quant",), "A quantization, such as q8_0 or q4_k_m. It is made once and cached.", "QUANT"),
        Option(("--dtype",), "float32, bfloat16 or float16.", "DTYPE"),
        Option(("--device",), "cpu, cuda, cuda:1 or mps.", "DEVICE"),
        Option(("--n-ctx",), "Context length, in tokens.", "N", int),
        Option(("--n-threads",), "CPU threads; by default, the cores this process may use.", "N", int),
        Option(("--n-gpu-layers",), "Layers that llama.cpp puts on the GPU.", "N", int),
        Option(("--chat-template",), "A Jinja template, or a file that holds one.", "TEMPLATE"),
        Option(("--n-seq-max",), "Requests that run at once.", "N", int),
        Option(("--max-image-pixels",), "The largest image that is taken.", "N", int),
        Option(("--projector",), "The mmproj file that lets a GGUF model see.", "FILE"),
        Option(("--det-model",), "For OCR, your own ONNX model that finds text.", "FILE"),
        Option(("--rec-model",), "For OCR, your own ONNX model that reads it.", "FILE"),
        Option(("--dictionary",), "That model's characters, one a line.", "FILE"),
        Option(("--revision",), "A branch, tag or commit on the hub.", "REV"),
        Option(("--trust-remote-code",), "Let the model run Python code of its own."),
        Option(("--no-check-memory",), "Load it even if it seems not to fit.", key="check_memory", value=False),
        Option(("--model",), "Which of a server's models.", "NAME"),
        Option(("--api-key-env",), "The environment variable that holds a server's key.", "NAME"),
        Option(("--timeout",), "Seconds to wait for a server's next token.", "S", float),
        Option(("--cert",), "A client certificate, for a server that asks for one.", "FILE"),
        Option(("--cert-key",), "Its private key.", "FILE"),
        Option(("--ca-cert",), "The authority that signed the server's certificate.", "FILE"),
        Option(("--tensor-parallel-size",), "GPUs that vLLM splits the model over.", "N", int),
        Option(("--gpu-memory-utilization",), "vLLM's share of each GPU's memory.", "X", float),
        Option(
            ("--engine-arg",),
            "Passed on to the engine; repeatable.",
            "KEY=VALUE",
            _pair,
            key="engine_args",
            pairs=True,
        ),
        Option(("--as",), "Bind the model to this variable.", "NAME", variable_name),
    ],
)

UNLOAD = Command("%unload", "[NAME]", "Free the model with this variable name or source; with no name, all of them.")
