"""Choosing a model's GGUF file and its projector, by their names."""

from __future__ import annotations

import re

_SHARD = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$", re.IGNORECASE)
_QUANT = re.compile(r"(?<![a-z0-9])((?:ud-)?(?:i?q|tq)\d(?:_[a-z0-9]{1,3})*|b?fp?(?:16|32)|mxfp4(?:_moe)?)(?![a-z0-9])")


def model_files(names: list[str]) -> list[str]:
    """The GGUF files that begin a language model: no projectors, importance matrices or later shards."""
    return [
        name
        for name in names
        if name.lower().endswith(".gguf")
        and not re.search("mmproj|imatrix", name.lower())
        and not ((shard := _SHARD.search(name)) and int(shard[1]) != 1)
    ]


def quant_of(name: str) -> str | None:
    found = _QUANT.findall(name.rpartition("/")[2].lower())
    return str(found[-1]).replace("fp16", "f16").replace("fp32", "f32") if found else None


def pick(names: list[str], wanted: str) -> list[str]:
    """The shards of the file that `wanted` names, by its quantization or its own name; or nothing."""
    wanted = wanted.lower()
    matches = [
        name for name in model_files(names) if name.lower() == wanted or quant_of(name) in (wanted, f"ud-{wanted}")
    ]
    if not matches:
        return []
    first = min(matches, key=len)
    if not (shard := _SHARD.search(first)):
        return [first]
    return [f"{first[: shard.start()]}-{part:05}-of-{shard[2]}.gguf" for part in range(1, int(shard[2]) + 1)]


def projector_for(model: str, names: list[str]) -> str | None:
    """The mmproj file among `names` that goes with `model`: one named after it, or any if there is no other model."""
    projectors = [name for name in names if name.lower().endswith(".gguf") and "mmproj" in name.lower()]
    own = [name for name in projectors if _family(name) == _family(model)]
    only_model = len({_family(name) for name in model_files(names)}) <= 1
    unnamed = [name for name in projectors if only_model and _family(model).startswith(_family(name))]
    preferred = ["f32"] * (quant_of(model) == "f32") + ["f16", "bf16", "q8_0"]

    def place(name: str) -> int:
        return preferred.index(quant) if (quant := quant_of(name)) in preferred else len(preferred)

    return min(own or unnamed, key=place, default=None)


def _family(name: str) -> str:
    """A file's name without its quantization, shard and role."""
    stem = _QUANT.sub("", _SHARD.sub("", name.rpartition("/")[2].lower()).removesuffix(".gguf"))
    return re.sub(r"mmproj|model|[\W_]", "", stem)
