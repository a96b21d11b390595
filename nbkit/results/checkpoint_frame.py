"""A checkpoint's rows as a frame. Nothing is locked or written, so a run may be adding to the file meanwhile."""

from __future__ import annotations

import json
import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nbkit.core import checks
from nbkit.core.config import GenerationConfig
from nbkit.core.tokens import StopReason
from nbkit.results.allowance import usual_allowance
from nbkit.results.codec import FAULTS, from_json
from nbkit.results.rows import Draws, Row
from nbkit.results.votes import answer_keys, calls_key, vote, voters

if TYPE_CHECKING:
    import pandas as pd

FORMAT, VERSION = "nbkit.map", 1
_LONGEST_HEADER = 4096
_LABELS = {"run": object, "row": "Int64"}
_ALWAYS = {
    "output": object,
    "confidence": "float64",
    "stop_reason": object,
    "generated_tokens": "Int64",
    "error": object,
}
_IF_ANY = {"seed": "UInt64", "tool_calls": object, "agreement": "float64", "voters": "Int64", "samples": object}
_IF_ANY |= {"time_s": "float64"}


def header_of(content: bytes) -> dict[str, Any] | None:
    """The first line, if it is a checkpoint's."""
    try:
        header = json.loads(content[:_LONGEST_HEADER].partition(b"\n")[0])
    except (ValueError, RecursionError):
        return None
    return header if isinstance(header, dict) and header.get("format") == FORMAT else None


def checkpoint_frame(content: bytes, name: str) -> pd.DataFrame:
    """In the order in which rows finished. A last line that is not whole is being written, or was cut by a kill."""
    import pandas as pd

    by_key, damaged, lines = {}, [], content.split(b"\n")
    for number, line in enumerate(lines[1:], 2):
        try:
            data = json.loads(line)
            by_key[from_json(data["key"], str)] = _record(data)
        except (*FAULTS, RecursionError):
            if line.strip() and number < len(lines):
                damaged.append(number)
    if damaged:
        warnings.warn(f"Skipped the damaged lines of {name}: {len(damaged):,}, from line {damaged[0]:,}.", stacklevel=3)
    records = list(by_key.values())
    used = dict.fromkeys(key for each in records for key, value in each.items() if value is not None)
    shares = [key for key in used if key.startswith("p_")]
    if 8 * len(shares) * len(records) > usual_allowance(len(content)) / 4:
        warnings.warn(f"The rows of {name} have too many different choices, so these have no columns.", stacklevel=3)
        shares = []
    kinds: dict[str, Any] = {key: kind for key, kind in _LABELS.items() if key in used}
    kinds |= _ALWAYS | dict.fromkeys(shares, "float64")
    kinds |= {key: kind for key, kind in _IF_ANY.items() if key in used}
    return pd.DataFrame({key: pd.Series([each.get(key) for each in records], dtype=kinds[key]) for key in kinds})


def _record(data: dict[str, Any]) -> dict[str, Any]:
    row, votes = _voted(Draws.from_json(data)) if "samples" in data else (Row.from_json(data), {})
    probs = {**(row.choice_probs or {}), **(row.field_probs or {})}
    return {
        "run": from_json(data.get("run"), str | None),
        "row": _count(data.get("row")),
        "time_s": from_json(data.get("time_s"), float | None),
        **{name: getattr(row, name) for name in (*_ALWAYS, "seed", "tool_calls")},
        "confidence": from_json(row.confidence, float | None),
        "generated_tokens": _count(row.generated_tokens),
        **{f"p_{name}": float(p) for name, p in probs.items()},
        **votes,
    }


def _count(number: object) -> int | None:
    return None if number is None else checks.whole("A count", number, 0, 2**63 - 1)


def _voted(draws: Draws) -> tuple[Row, dict[str, Any]]:
    """The file does not hold what a run voted on, so whole answers are compared, and all are given."""
    endings = [None if row.error else StopReason(row.stop_reason) for row in draws.rows]
    texts = [row.output if votes else None for row, votes in zip(draws.rows, voters(endings), strict=True)]
    plain = GenerationConfig()
    if any(row.choice_probs for row in draws.rows):
        plain = replace(plain, choices=("a", "b"))
    elif any(row.field_probs is not None for row in draws.rows):
        plain = replace(plain, schema={"type": "object"})
    both = zip(draws.rows, answer_keys(texts, plain), strict=True)
    groups = vote([calls_key(row.calls()) if row.tool_calls and not row.error else key for row, key in both]).groups
    sizes = {group[0]: sum(draws.counts[at] for at in group) for group in groups}
    best, total = max(sorted(sizes), key=sizes.__getitem__, default=0), sum(sizes.values())
    samples = [(row.output, count) for row, count in zip(draws.rows, draws.counts, strict=True)]
    agreement = sizes[best] / total if total else None
    return draws.standing_for_all(best), {"agreement": agreement, "voters": _count(total), "samples": samples}
