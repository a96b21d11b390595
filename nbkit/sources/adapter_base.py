"""The model that an adapter was trained on: where it is, and whether a loaded model is that one."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from nbkit.core.errors import LoadError
from nbkit.sources.adapters import AdapterFiles
from nbkit.sources.hub import HubRepo
from nbkit.sources.source import Source, on_disk
from nbkit.sources.tensors import Floats, TensorFile
from nbkit.sources.weights import read_settings, weight_paths

SAMPLED = 1024
"""The numbers that are compared, from the start of each tensor."""
EMBEDDING, FINAL_NORM = "the embedding", "the final norm"
"""What a quantization rescales in no way."""
_ROLES = {
    EMBEDDING: re.compile(r"((model|transformer|language_model)\.)*(embed_tokens|wte)\.weight"),
    FINAL_NORM: re.compile(r"((model|transformer|language_model)\.)*(norm|ln_f)\.weight"),
}
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_IN_HUB_CACHE = re.compile(r"models--(?:([\w.-]+?)--)?([\w.-]+)[/\\]snapshots[/\\]")
_FORMAT = re.compile(
    r"(?<![a-z\d])(i?q\d(_(k|nl|\d|x*[sml]))*|ud|i1|imat(rix)?|b?fp?(16|32)|(mx|nv)?fp[48]|int[48]|nf4|w\da\d+|\d[-_]?bits?"
    r"|gguf|ggml|mlx|awq|gptq|bnb|dwq|unsloth|quantized|dynamic|hf|base|pt|\d{5}-of-\d{5}"
    r"|[a-f\d]{12})(?![a-z\d])"  # the digest in the name of a conversion
)
_SIZE = re.compile(r"\d[bm](?![a-z\d])")


@dataclass(frozen=True)
class Identity:
    """What is known of a model: the start of its tensors, and the names that it goes by.

    A `published` name is a hub id. Others are whatever somebody called a file.
    """

    names: list[str]
    published: bool = False
    samples: Mapping[str, Floats] = field(default_factory=dict)
    rounding: float = 0.0
    """The error that its quantization may have, as a share of a sample's largest number."""


def identity_of(source: Source) -> Identity:
    """Of a folder of weights. A model in memory is taken for the one that it was loaded from."""
    folder = source.folder if source.model is None else local_folder(source.name)
    return Identity([source.name], source.repo is not None, _samples(folder) if folder else {})


def locate(named: str | None, files: AdapterFiles) -> str | None:
    """The base that an adapter names, as a source for `load`; `None` if it is a path that this machine lacks."""
    if named is None:
        return None
    if folder := _on_this_machine(named, files.weights.parent):
        return str(folder)
    if cached := _IN_HUB_CACHE.search(named):
        return "/".join(filter(None, cached.groups()))
    return named if _HUB_ID.fullmatch(named) else None


def local_folder(base: str | None) -> Path | None:
    """Where the files of what `locate` gave are, with no download."""
    return None if base is None else on_disk(base)[0] or HubRepo(base, None).snapshot()


def mismatch(named: str, base: str | None, loaded: Identity) -> str | None:
    """Why `loaded` is not the model that is `named`, and found at `base`. `None` if it is, or if nothing tells."""
    folder = local_folder(base)
    theirs = _samples(folder) if folder else {}
    shared = [name for name in loaded.samples if name in theirs]
    if differing := [name for name in shared if not _alike(theirs[name], loaded, name)]:
        return f"their weights differ, as in {differing[0]}"
    if set(shared) - _ROLES.keys():  # a fine-tune may leave those two nearly as they were
        return None
    wanted, names = base or named, list(filter(None, loaded.names))
    if any(_same_name(wanted, name) for name in names):
        return None
    published = loaded.published and base is not None and "/" in base and not Path(base).is_absolute()
    return "their names differ" if published or any(_are_kin(wanted, name) for name in names) else None


def whole_model_beside(files: AdapterFiles, source: Source) -> str | None:
    """The folder of the model that is saved with an adapter, unless that is not the base which it names.

    Such a model often has the adapter merged into it, and would get it twice.
    """
    whole = replace(source, without_adapter=True)
    if files.base and (base := locate(files.base, files)):
        beside = Identity([whole.name], published=True) if whole.repo else identity_of(whole)
        if mismatch(files.base, base, beside):
            return None
    return str(whole.folder)


def _on_this_machine(named: str, adapter: Path) -> Path | None:
    """A relative path was relative to where training ran, which is often a folder above the adapter."""
    places: Iterable[str] = [named, *(str(above / named) for above in adapter.parents[:3])]
    found = (on_disk(place)[0] for place in places)
    return next((path for path in found if path and os.path.isfile(path / "config.json")), None)  # noqa: PTH113


def _samples(folder: Path) -> dict[str, Floats]:
    """Quantizers such as AWQ move scales between tensors, so a quantized model gives only those that they leave."""
    samples: dict[str, Floats] = {}
    with suppress(LoadError, OSError):
        quantized = read_settings(folder / "config.json").keys() & {"quantization", "quantization_config"}
        for file in (TensorFile(path) for path in weight_paths(folder) if path.suffix == ".safetensors"):
            for name, shape in file.shapes.items():
                role = next((role for role, pattern in _ROLES.items() if pattern.fullmatch(name)), None)
                if role or (len(shape) == 2 and not quantized):
                    samples[role or name] = file.start(name, SAMPLED)
    return samples


def _alike(expected: Floats, loaded: Identity, name: str) -> bool:
    """Within rounding to bfloat16. Some engines store a norm with the 1 that its model adds to it."""
    found = loaded.samples[name]
    if len(found) != len(expected):
        return False
    slack = 1e-7 + (loaded.rounding * float(np.abs(expected).max(initial=0)) if name == EMBEDDING else 0)
    offsets = (0, 1, -1) if name == FINAL_NORM else (0,)
    return any(np.allclose(found, expected + each, rtol=2**-7, atol=slack + abs(each) * 2**-8) for each in offsets)


def _stem(name: str) -> str:
    return re.split(r"[/\\]", name.rstrip("/\\"))[-1].partition(":")[0].lower()


def _are_kin(one: str, other: str) -> bool:
    """Whether both are like a model's official name, with its family and size, and not somebody's nickname for it."""
    stems = [_FORMAT.sub("", _stem(name)) for name in (one, other)]
    families = [set(re.findall(r"[a-z]{3,}", stem)) - {"instruct", "chat", "model"} for stem in stems]
    return all(map(_SIZE.search, stems)) and not families[0].isdisjoint(families[1])


def _same_name(one: str, other: str) -> bool:
    """But for the owner, a maker's name in front, punctuation, and words for formats and quants."""
    short, long = sorted((re.sub(r"[\W_]", "", _FORMAT.sub("", _stem(name))) for name in (one, other)), key=len)
    return bool(short) and long.endswith(short)
