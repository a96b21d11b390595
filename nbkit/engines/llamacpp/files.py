"""Choosing a model's GGUF file and its projector, by their names."""

from __future__ import annotations

import re

_SHARD = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$", re.IGNORECASE)
_QUANT = re.compile(
    r"(?<![a-z0-9])((?:ud-)?(?:(?:i?q|tq)\d(?:_[a-z0-9]{1,3})*|b?fp?(?:16|32)|(?:mx|nv)fp[48](?:_moe)?))(?![a-z0-9])"
)
# The draft heads of llama.cpp's common/download.cpp, and importance matrices.
_ROLES = "mtp|eagle3|dflash2?|dspark|imatrix"
_NO_MODEL = re.compile(rf"mmproj|(^|/)({_ROLES})[-_.][^/]*$")
_ROLE_IN_NAME = re.compile(rf"(?<![a-z0-9])({_ROLES})(?![a-z0-9])")


def model_files(names: list[str]) -> list[str]:
    """The GGUF files that begin a language model: no projectors, draft heads, importance matrices or later shards.

    A whole model may be called `Model-MTP-Q8_0` too, so such a name counts only where there is no other.
    """
    files = [name for name in _first_shards(names) if not _is_no_model(name.lower())]
    roles = {name: len(set(_ROLE_IN_NAME.findall(name.lower()))) for name in files}
    fewest = min(roles.values(), default=0)
    return [name for name in roles if roles[name] == fewest]


def quant_of(name: str) -> str | None:
    found = _QUANT.findall(name.rpartition("/")[2].lower())
    return str(found[-1]).replace("fp16", "f16").replace("fp32", "f32") if found else None


def pick(names: list[str], wanted: str) -> list[str]:
    """The shards of the file that `wanted` names, by its quantization or its own name; or nothing."""
    wanted = wanted.lower()
    quants = (wanted, f"ud-{wanted}", f"{wanted}_moe")
    matches = [name for name in _first_shards(names) if name.lower() == wanted]
    matches = matches or [name for name in model_files(names) if quant_of(name) in quants]
    if not matches:
        return []
    first = min(matches, key=len)
    if not (shard := _SHARD.search(first)):
        return [first]
    return [f"{first[: shard.start()]}-{part:05}-of-{shard[2]}.gguf" for part in range(1, int(shard[2]) + 1)]


def projector_for(model: str, names: list[str], *, related: bool = False) -> str | None:
    """The mmproj file among `names` that goes with `model`: one named after it, or else one that names no other.

    The files of a repository are `related`. In a folder, that is so only if it has no other model.
    """
    projectors = [name for name in names if name.lower().endswith(".gguf") and "mmproj" in name.lower()]
    own = [name for name in projectors if _family(name) == _family(model)]
    only_model = len({_family(name) for name in model_files(names)}) <= 1
    unnamed = [name for name in projectors if (related or only_model) and _family(model).startswith(_family(name))]
    preferred = ["f32"] * (quant_of(model) == "f32") + ["f16", "bf16", "q8_0"]

    def rank(name: str) -> tuple[int, int, int]:
        folder = name[: name.rfind("/") + 1]
        nearness = len(folder) if model.startswith(folder) else -1
        quant = quant_of(name)
        return -nearness, -len(_family(name)), preferred.index(quant) if quant in preferred else len(preferred)

    return min(own or unnamed or (projectors if related and only_model else []), key=rank, default=None)


def same_but_for_quant(one: str, other: str) -> bool:
    return (one.rpartition("/")[0], _family(one)) == (other.rpartition("/")[0], _family(other))


def _first_shards(names: list[str]) -> list[str]:
    files = [name for name in names if name.lower().endswith(".gguf")]
    return [name for name in files if not ((shard := _SHARD.search(name)) and int(shard[1]) != 1)]


def _is_no_model(name: str) -> bool:
    return bool(_NO_MODEL.search(name)) or ("imatrix" in name and quant_of(name) is None)


def _family(name: str) -> str:
    """A file's name without its quantization, shard and role."""
    stem = _QUANT.sub("", _SHARD.sub("", name.rpartition("/")[2].lower()).removesuffix(".gguf"))
    return re.sub(r"mmproj|model|[\W_]", "", stem)
