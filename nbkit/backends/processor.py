"""A transformers processor, as the senses of a model on transformers or MLX."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from nbkit.backends import tekken, weights
from nbkit.backends.hearing import Hearing
from nbkit.core.audio import RATE
from nbkit.core.errors import InputError, LoadError, NbkitError, detached
from nbkit.decoding.blocks import Encode
from nbkit.decoding.engine import Vocabulary
from nbkit.decoding.media import LOW_DETAIL_SIDE, media_tokens, scaled_down

_TILING_SWITCHES = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")
_ABOUT_TEXT = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
# These attend across the whole prompt, or to images from outside it, so they cannot be fed in chunks.
_UNCHUNKABLE = ("paligemma", "mllama", "instructblip", "blip-2", "idefics", "git", "kosmos-2")


def placeholder_ids(settings: Mapping[str, Any]) -> dict[str, int]:
    """From a model's config: for each kind of media that it takes, the token that stands for them."""
    found = {
        kind: settings.get(f"{kind}_token_id", settings.get(f"{kind}_token_index"))
        for kind, tower in (("image", "vision_config"), ("audio", "audio_config"))
        if settings.get(tower) and settings.get("model_type") not in _UNCHUNKABLE
    }
    return {kind: token for kind, token in found.items() if isinstance(token, int)}


def load_processor(folder: Path, trust_remote_code: bool) -> Any:
    """By its class where the files name one, since mlx-vlm replaces `AutoProcessor` for the whole process."""
    import transformers

    files = ("processor_config.json", "preprocessor_config.json", "tokenizer_config.json")
    names = (weights.read_settings(folder / file).get("processor_class") or "" for file in files)
    kind = next(filter(None, (getattr(transformers, name, None) for name in names)), transformers.AutoProcessor)
    options = tekken.USUAL if (folder / tekken.FILE).exists() else {}
    return kind.from_pretrained(folder, trust_remote_code=trust_remote_code, **options)


def processor_template(folder: Path) -> str | None:
    """Older repositories keep the template that knows about images apart from the tokenizer's."""
    return weights.read_settings(folder / "chat_template.json").get("chat_template")


class ProcessorSenses:
    """`positions(ids, inputs)` says how far a tile moves the position, on a model where that is not its length."""

    def __init__(
        self,
        open_processor: Callable[[], Any],
        placeholders: Mapping[str, int],
        vocabulary: Vocabulary,
        positions: Callable[[list[int], dict[str, Any]], int] | None = None,
    ) -> None:
        self.kinds = frozenset(placeholders)
        self._open_processor = open_processor
        self._placeholders = placeholders
        self._vocabulary = vocabulary
        self._positions = positions
        self._hearing = Hearing(self._hear)

    def marker(self, kind: str, written: str | None) -> str:
        return str(getattr(self._processor, f"{kind}_token"))

    def layout(self, kind: str, item: Any, detail: str) -> list[int]:
        try:
            inputs = self._sound(item) if kind == "audio" else self._picture(item, detail)
        except NbkitError:
            raise
        except Exception as error:
            cure = "Try one of a more usual size and shape."
            raise detached(error, InputError, f"The model's processor refused this {kind}", cure) from None
        ids = inputs["input_ids"][0].tolist()
        inputs = {name: value for name, value in inputs.items() if name not in _ABOUT_TEXT and hasattr(value, "shape")}
        spans = _runs(ids, self._placeholders[kind])
        if not spans:
            raise InputError(f"This {kind} is too small for the model to make anything of. Use a larger one.")
        # Tiles that are framed one by one are encoded one by one, which keeps memory flat.
        tiled = len(spans) > 1 and all(each.ndim > 3 and each.shape[1] == len(spans) for each in inputs.values())
        for index, (start, end) in enumerate(spans if tiled else [(spans[0][0], spans[-1][1])]):
            own = {name: value[:, index : index + 1].clone() for name, value in inputs.items()} if tiled else inputs
            positions = self._positions(ids[start:end], own) if self._positions and kind == "image" else None
            ids[start:end] = media_tokens(ids[start:end], (kind, own), positions)
        return list(ids)

    def join(self, pieces: Sequence[str | tuple[str, list[int]]], encode: Encode) -> list[int]:
        """The plain text at a layout's edges is tokenized with its neighbours, as the processor itself would."""
        text, cores, stand_ins = "", [], set()
        for piece in pieces:
            if isinstance(piece, str):
                text += piece
                continue
            marker, layout = self.marker(piece[0], None), piece[1]
            fixed = [index for index, token in enumerate(layout) if type(token) is not int or token in self._special]
            cores.append(layout[fixed[0] : fixed[-1] + 1])
            stand_ins.update(self._vocabulary.encode(marker)[-1:])
            text += self._spelt(layout[: fixed[0]]) + marker + self._spelt(layout[fixed[-1] + 1 :])
        waiting, ids = iter(cores), encode(text)
        joined: list[int] = []
        for index, token in enumerate(ids):
            core = next(waiting) if token in stand_ins else [token]
            # Some processors frame only a marker that the template has not framed.
            framed = len(core) > 2 and (ids[index - 1 : index], ids[index + 1 : index + 2]) == (core[:1], core[-1:])
            joined += core[1:-1] if framed else core
        return joined

    @cached_property
    def _special(self) -> frozenset[int]:
        return self._vocabulary.special_ids()

    @cached_property
    def _processor(self) -> Any:
        """Opened at the first image, so that a model whose processor needs more packages still takes text."""
        try:
            processor = self._open_processor()
            folder = tekken.folder_of(getattr(processor, "tokenizer", None))
            return load_processor(folder, trust_remote_code=False) if folder else processor
        except Exception as error:
            wanted = [name for name in ("torchvision", "num2words", "timm", "librosa") if name in str(error).lower()]
            cure = f"Run: %pip install {' '.join(wanted)}" if wanted else "Check that the model's files are complete."
            raise detached(error, LoadError, "The model's processor did not load", cure) from None

    def _spelt(self, ids: Sequence[int]) -> str:
        return b"".join(map(self._vocabulary.piece, ids)).decode()

    def _picture(self, image: Any, detail: str) -> Any:
        switches = [name for name in _TILING_SWITCHES if hasattr(self._processor.image_processor, name)]
        if detail == "low" and switches:
            return self._run("image", images=[image], **dict.fromkeys(switches, False))
        whole = self._run("image", images=[image])
        if detail == "high" or max(image.size) <= LOW_DETAIL_SIDE:
            return whole
        small = self._run("image", images=[scaled_down(image)])
        return min(whole, small, key=lambda inputs: inputs["input_ids"].shape[1])

    def _sound(self, audio: Any) -> Any:
        extractor = self._processor.feature_extractor
        if extractor.sampling_rate != RATE:
            raise InputError(f"This model takes sound at {extractor.sampling_rate} Hz, and nbkit gives only {RATE}.")
        self._hearing.require_whole(len(audio.samples))
        return self._hear(audio.samples)

    def _hear(self, samples: Any) -> Any:
        return self._run("audio", audio=[samples], sampling_rate=RATE)

    def _run(self, kind: str, **given: Any) -> Any:
        return self._processor(text=self.marker(kind, None), add_special_tokens=False, return_tensors="pt", **given)


def _runs(ids: list[int], token: int) -> list[tuple[int, int]]:
    groups = itertools.groupby(range(len(ids)), lambda index: ids[index] == token)
    return [(places[0], places[-1] + 1) for places in (list(group) for inside, group in groups if inside)]
