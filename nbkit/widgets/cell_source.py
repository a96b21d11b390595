"""A playground's request, as a cell that gives the same answer.

The cell is Python, since a magic's answer also depends on `%config`, and its body cannot hold every text.
"""

from __future__ import annotations

import io
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL.Image import Image

from nbkit.core.config import is_greedy
from nbkit.core.errors import InputError
from nbkit.core.files import write_bytes
from nbkit.core.messages import Message, Prompt
from nbkit.core.tokens import StopReason
from nbkit.decoding.context import Context
from nbkit.media.images import image_digest, open_image
from nbkit.models.llm import LLM
from nbkit.results.generation import Generation
from nbkit.widgets.model_source import model_source

Attachment = tuple[str, Image]
"""An uploaded image, after its file's name."""


def cell_source(
    llm: LLM,
    prompt: Prompt,
    options: Mapping[str, Any],
    answer: Generation,
    attached: Sequence[Attachment] = (),
    context: Context = (),
) -> str:
    """`prompt` is a checked one, and `context` what the answer ran under.

    An image that is not yet a file in the working directory is saved there.
    """
    settings = {name: value for name, value in options.items() if name != "seed"}
    remarks = []
    if not is_greedy(answer.config):
        if answer.seed is None:
            remarks.append("This backend takes no seed, so it may give another answer.")
        else:
            settings["seed"] = answer.seed
    if answer.stop_reason in (StopReason.USER, StopReason.ERROR):
        if count := answer.profile.generated_tokens:
            settings["max_tokens"] = count
        else:
            remarks.append("This backend did not count the tokens, so it may go on past where it was stopped.")
    if not isinstance(prompt, list):
        lines = [f"{prompt!r},"]
    else:
        names = {image_digest(image): name for name, image in attached}
        lines = ["[", *(f"    {_written(message, names)!r}," for message in prompt), "],"]
    lines.append(" ".join(f"{name}={value!r}," for name, value in settings.items()))
    comments, arguments = "".join(f"# {each}\n" for each in remarks), "".join(f"    {line}\n" for line in lines)
    return f"{comments}{model_source(llm, context)}.generate(\n{arguments})"


def _written(message: Message, names: Mapping[str, str]) -> Message:
    if not isinstance(parts := message["content"], list):
        return message
    if any(part["type"] == "audio" for part in parts):
        raise InputError("A cell cannot hold the audio in this chat. Pass the playground's .chat to generate instead.")
    filed = [{**part, "image": _file_of(part["image"], names)} if part["type"] == "image" else part for part in parts]
    return {**message, "content": filed}


def _file_of(image: Image, names: Mapping[str, str]) -> str:
    """A file with exactly these pixels: the one that was uploaded, if it is here, or else a PNG. None is replaced."""
    digest = image_digest(image)
    given = Path(re.sub(r"[^\w .()-]", "_", names.get(digest, "image.png"))[-80:])
    others = (Path(f"{given.stem}{f'-{number}' if number > 1 else ''}.png") for number in itertools.count(1))
    for path in itertools.chain([given], others):
        if not os.path.lexists(path) and path.suffix == ".png":
            image.save(file := io.BytesIO(), "PNG")
            write_bytes(path, file.getvalue())
            break
        with suppress(InputError):  # it is missing, or no image
            if image_digest(open_image(path)) == digest:
                break
    return str(path)
