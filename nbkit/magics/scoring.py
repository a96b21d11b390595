"""`%%score` and `%%compare`."""

from __future__ import annotations

from nbkit.analysis.compare import compare_checked
from nbkit.core.config import PROMPT_OPTIONS, SCORE_OPTIONS, GenerationConfig
from nbkit.core.errors import InputError
from nbkit.magics.arguments import Command, Flag
from nbkit.magics.cell import Cell, with_images
from nbkit.magics.flags import BY, PROFILE_FLAGS, PROMPT_FLAGS, STEER_FLAGS, flags_of, output_flag
from nbkit.media.parts import PartReader
from nbkit.models.base import client_of
from nbkit.models.llm import LLM
from nbkit.views.comparison import comparison_view
from nbkit.views.scores import scores_view

SCORE = Command(
    "%%score",
    "[MODEL] [options]",
    [
        output_flag("Scores"),
        Flag("--prompt TEXT", "Score the text as the answer to this prompt.", variable=True),
        Flag("--echo", "Score the prompt too."),
        *flags_of(GenerationConfig, set(SCORE_OPTIONS).difference(PROMPT_OPTIONS)),
        *PROMPT_FLAGS,
        *STEER_FLAGS,
        BY,
        *PROFILE_FLAGS,
    ],
)
COMPARE = Command(
    "%%compare",
    "A B ... [options]",
    [
        output_flag("Comparison"),
        Flag("--text", "The body is the text to force, not a prompt."),
        Flag("--layers", "Also chart how far each model's residual stream is from the first's, layer by layer."),
        Flag("-n --max-tokens N", "The most tokens to generate. Default: 128.", int),
        Flag("-t --temperature T", "The temperature of each model's answer. Default: 0, which is greedy.", float),
        *flags_of(GenerationConfig, ("seed", "stop")),
        *PROMPT_FLAGS,
    ],
    most_positionals=16,
)


def score(cell: Cell) -> None:
    """Tint the cell's own text by how likely a model finds each token.

    MODEL is a variable or a source; without it the current model is used, or else the default one.
    The body is literal text, in which only {{name}}, {{name.attr}} and {{name["key"]}} are filled in.
    In --prompt, a variable that holds an image puts the image at that place. The result is also in _scores.
    """
    text, images = cell.prompt(text_only=True), cell.images()
    by, profile, prompt, echo = cell.setting("by"), cell.setting("profile"), cell.take("prompt"), cell.take("echo")
    config = cell.config(["top_logprobs"] if prompt is None else ["top_logprobs", "system"])
    with cell.replacing("_scores") as begin:
        model = cell.language_model(sees=bool(images) or isinstance(prompt, list))
        job = client_of(model).start_scoring(text, prompt, cell.fitted(config, model), bool(echo), images)
        begin()

    def keep() -> None:
        cell.keep("_scores", scores := job.result())
        cell.show(scores_view(scores, by, cell.hints), profile and scores.profile)

    cell.watch(job, keep)


def compare(cell: Cell) -> None:
    """Force the same tokens through several models, and show where they differ from the first.

    Each is a variable or a source. The body is a prompt, and the first model's greedy answer is what is forced.
    The result is also in _comparison.
    """
    is_text, layers = cell.take("text", False), cell.take("layers", False)
    body = cell.prompt(text_only=is_text)
    if images := cell.images():
        if is_text:
            raise InputError("--image goes with a prompt, and --text makes the body a text. Leave one out.")
        body = with_images(images, body, PartReader())  # a bad one is refused before any download
    if len(set(cell.names)) < max(2, len(cell.names)):
        raise InputError("%%compare needs two or more different models, as in: %%compare full q4")
    config = cell.config([] if is_text else ["system"])
    with cell.replacing("_comparison") as begin:
        models = {name: cell.models.find(name, LLM) for name in cell.names}
        for model in models.values():  # all get the same prompt, so what one cannot take, none gets
            config = cell.fitted(config, model, refusing=False)
        prompt, text = (None, body) if is_text else (body, None)
        comparison = compare_checked(models, config, cell.options, prompt=prompt, text=text, layers=layers, begin=begin)
    cell.keep("_comparison", comparison)
    cell.show(comparison_view(comparison, cell.hints))
