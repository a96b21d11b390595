"""A transformers processor as a `MediaProcessor`: it turns images and audio into tokens, here and on MLX."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from nbkit.core.audio import RATE
from nbkit.core.errors import InputError, LoadError, NbkitError, detached
from nbkit.decoding.blocks import Encode
from nbkit.decoding.engine import Vocabulary
from nbkit.decoding.multimodal import LOW_DETAIL_SIDE, media_tokens, scaled_down
from nbkit.engines.transformers import tekken
from nbkit.engines.transformers.audio_limit import AudioLimit
from nbkit.sources import weights

_TILING_SWITCHES = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")
_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
# These attend across the whole prompt, or to images from outside it, so they cannot be fed in chunks.
_UNCHUNKABLE = ("paligemma", "mllama", "instructblip", "blip-2", "idefics", "git", "kosmos-2")


def placeholder_ids(settings: Mapping[str, Any]) -> dict[str, int]:
    """From a model's config: for each kind of media that it takes, its placeholder token."""
    found = {
        kind: settings.get(f"{kind}_token_id", settings.get(f"{kind}_token_index"))
        for kind, tower in (("image", "vision_config"), ("audio", "audio_config"))
        if settings.get(tower) and settings.get("model_type") not in _UNCHUNKABLE
    }
    return {kind: token for kind, token in found.items() if isinstance(token, int)}


def _load_processor(folder: Path, trust_remote_code: bool) -> Any:
    """By its class where the files name one, since mlx-vlm replaces `AutoProcessor` for the whole process."""
    import transformers

    files = ("processor_config.json", "preprocessor_config.json", "tokenizer_config.json")
    names = (weights.read_settings(folder / file).get("processor_class") or "" for file in files)
    kind = next(filter(None, (getattr(transformers, name, None) for name in names)), transformers.AutoProcessor)
    options = tekken.STANDARD_TOKENIZER if (folder / tekken.FILE).exists() else {}
    return kind.from_pretrained(folder, trust_remote_code=trust_remote_code, **options)


class TransformersProcessor:
    """Making one gives `vocabulary` the chat template that knows about media, where the model keeps that apart.

    Args:
        given: The model's folder, or the processor of a model in memory.
        trust_remote_code: Lets a processor that comes with the model's files run.
        placeholders: What `placeholder_ids` gave.
        vocabulary: The model's tokenizer.
        positions: How many positions a tile's ids and inputs take, on a model where that is not its token count.
    """

    def __init__(
        self,
        given: Path | Any,
        trust_remote_code: bool,
        placeholders: Mapping[str, int],
        vocabulary: Vocabulary,
        positions: Callable[[list[int], dict[str, Any]], int] | None = None,
    ) -> None:
        self.kinds = frozenset(placeholders)
        self._given, self._trust_remote_code = given, trust_remote_code
        self._placeholders = placeholders
        self._vocabulary = vocabulary
        self._positions = positions
        self._audio_limit = AudioLimit(self._process_audio)
        if isinstance(given, Path):
            template = weights.read_settings(given / "chat_template.json").get("chat_template")
        else:
            template = given.chat_template
        if template and isinstance(template, str):
            vocabulary.chat_template = template

    def marker(self, kind: str, written: str | None) -> str:
        return str(getattr(self._processor, f"{kind}_token"))

    def layout(self, kind: str, item: Any, detail: str) -> list[int]:
        try:
            inputs = self._audio_inputs(item) if kind == "audio" else self._image_inputs(item, detail)
        except NbkitError:
            raise
        except Exception as error:
            cure = "Try one of a more usual size and shape."
            raise detached(error, InputError, f"The model's processor refused this {kind}", cure) from None
        ids = inputs["input_ids"][0].tolist()
        inputs = {name: value for name, value in inputs.items() if name not in _TEXT_INPUTS and hasattr(value, "shape")}
        spans = _spans_of(ids, self._placeholders[kind])
        if not spans:
            raise InputError(f"This {kind} is too small for the model to make anything of. Use a larger one.")
        # Where each tile has its own span of placeholders, tiles are encoded one by one, which keeps memory flat.
        tiled = len(spans) > 1 and all(each.ndim > 3 and each.shape[1] == len(spans) for each in inputs.values())
        for index, (start, end) in enumerate(spans if tiled else [(spans[0][0], spans[-1][1])]):
            own = {name: value[:, index : index + 1].clone() for name, value in inputs.items()} if tiled else inputs
            positions = self._positions(ids[start:end], own) if self._positions and kind == "image" else None
            ids[start:end] = media_tokens(ids[start:end], (kind, own), positions)
        return list(ids)

    def join(self, pieces: Sequence[str | tuple[str, list[int]]], encode: Encode) -> list[int]:
        """The plain text at a layout's edges is tokenized with its neighbours, as the processor itself would."""
        text, bodies, marker_ids = "", [], set()
        for piece in pieces:
            if isinstance(piece, str):
                text += piece
                continue
            marker, layout = self.marker(piece[0], None), piece[1]
            fixed = [index for index, token in enumerate(layout) if type(token) is not int or token in self._special]
            bodies.append(layout[fixed[0] : fixed[-1] + 1])
            marker_ids.update(self._vocabulary.encode(marker)[-1:])
            text += self._text_of(layout[: fixed[0]]) + marker + self._text_of(layout[fixed[-1] + 1 :])
        remaining, ids = iter(bodies), encode(text)
        joined: list[int] = []
        for index, token in enumerate(ids):
            body = next(remaining) if token in marker_ids else [token]
            # Some processors add start and end tokens only if the template has not put them around the marker.
            enclosed = len(body) > 2 and (ids[index - 1 : index], ids[index + 1 : index + 2]) == (body[:1], body[-1:])
            joined += body[1:-1] if enclosed else body
        return joined

    @cached_property
    def _special(self) -> frozenset[int]:
        return self._vocabulary.special_ids()

    @cached_property
    def _processor(self) -> Any:
        """Opened at the first image, so that a model whose processor needs more packages still takes text."""
        try:
            given = self._given
            processor = _load_processor(given, self._trust_remote_code) if isinstance(given, Path) else given
            folder = tekken.folder_of(getattr(processor, "tokenizer", None))
            return _load_processor(folder, trust_remote_code=False) if folder else processor
        except Exception as error:
            wanted = [name for name in ("torchvision", "num2words", "timm", "librosa") if name in str(error).lower()]
            cure = f"Run: %pip install {' '.join(wanted)}" if wanted else "Check that the model's files are complete."
            raise detached(error, LoadError, "The model's processor did not load", cure) from None

    def _text_of(self, ids: Sequence[int]) -> str:
        return b"".join(map(self._vocabulary.piece, ids)).decode()

    def _image_inputs(self, image: Any, detail: str) -> Any:
        switches = [name for name in _TILING_SWITCHES if hasattr(self._processor.image_processor, name)]
        if detail == "low" and switches:
            return self._run("image", images=[image], **dict.fromkeys(switches, False))
        whole = self._run("image", images=[image])
        if detail == "high" or max(image.size) <= LOW_DETAIL_SIDE:
            return whole
        small = self._run("image", images=[scaled_down(image)])
        return min(whole, small, key=lambda inputs: inputs["input_ids"].shape[1])

    def _audio_inputs(self, audio: Any) -> Any:
        extractor = self._processor.feature_extractor
        if extractor.sampling_rate != RATE:
            raise InputError(f"This model takes sound at {extractor.sampling_rate} Hz, and nbkit gives only {RATE}.")
        self._audio_limit.require_whole(len(audio.samples))
        return self._process_audio(audio.samples)

    def _process_audio(self, samples: Any) -> Any:
        return self._run("audio", audio=[samples], sampling_rate=RATE)

    def _run(self, kind: str, **given: Any) -> Any:
        return self._processor(text=self.marker(kind, None), add_special_tokens=False, return_tensors="pt", **given)


def _spans_of(ids: list[int], token: int) -> list[tuple[int, int]]:
    groups = itertools.groupby(range(len(ids)), lambda index: ids[index] == token)
    return [(places[0], places[-1] + 1) for places in (list(group) for inside, group in groups if inside)]
