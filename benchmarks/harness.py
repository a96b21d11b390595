"""Taking turns between two sides, and reporting the result with its spread."""

from __future__ import annotations

import compileall
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support.kernel import ROOT, Kernel

STORY = "Tell me a long story about a lighthouse keeper."
_RELEASE = "3d7eddc"
Side = Callable[[], float]


@dataclass(frozen=True)
class Row:
    """`target` is like ">= 0.93"."""

    name: str
    values: list[float]
    target: str
    detail: str = ""

    def __str__(self) -> str:
        middle, (sign, bound) = statistics.median(self.values), self.target.split()
        met = middle >= float(bound) if sign == ">=" else middle <= float(bound)
        low, _, high = statistics.quantiles(self.values, method="inclusive") if self.values[1:] else [middle] * 3
        spread = f"{low:.3g} to {high:.3g}, n={len(self.values)}" if self.values[1:] else "once"
        cells = [self.name, f"{middle:.3g}", spread, self.target, "met" if met else "MISSED", self.detail]
        return f"| {' | '.join(cells)} |"


def turns(ours: Side, theirs: Side, rounds: int, warm: bool = False) -> list[tuple[float, float]]:
    """After a warm-up, each round runs both sides, and the side that goes first alternates."""
    if not warm:
        ours(), theirs()
    return [(ours(), theirs()) if turn % 2 else (theirs(), ours())[::-1] for turn in range(rounds)]


def row_of(name: str, target: str, pairs: list[tuple[float, float]], unit: str = "tokens/s") -> Row:
    one, other = (statistics.median(side) for side in zip(*pairs, strict=True))
    return Row(name, [a / b for a, b in pairs], target, f"{one:.3g} against {other:.3g} {unit}")


def ratio(
    name: str, target: str, ours: Side, theirs: Side, rounds: int, unit: str = "tokens/s", warm: bool = False
) -> Row:
    return row_of(name, target, turns(ours, theirs, rounds, warm), unit)


@contextmanager
def copies() -> Iterator[tuple[Path, Path]]:
    """Folders with this nbkit and with the release, both compiled as pip leaves them."""
    with tempfile.TemporaryDirectory() as folder:
        now, then, archive = (Path(folder, name) for name in ("now", "then", "release.tar"))
        shutil.copytree(ROOT / "nbkit", now / "nbkit")
        subprocess.run(["git", "archive", "--output", archive, _RELEASE, "nbkit"], cwd=ROOT, check=True)
        shutil.unpack_archive(archive, then)
        compileall.compile_dir(folder, quiet=1)
        yield now, then


def kernel_on(copy: Path) -> Kernel:
    return Kernel(cwd=copy, env={"PYTHONPATH": str(copy)})


@contextmanager
def notebook(model: str, copy: Path | None = None) -> Iterator[Kernel]:
    """A kernel in which `%model` has loaded this line, as `llm`. `copy` is one of `copies`."""
    with kernel_on(copy) if copy else Kernel() as kernel:
        kernel.check(f"%load_ext nbkit\n%model {model} --device cpu --as llm")
        yield kernel


def cell_speed(kernel: Kernel, options: str, prompt: str = STORY) -> Side:
    """The decoding speed of a real `%%generate` cell, with its live display."""

    def run() -> float:
        if len(kernel.check(f"%%generate {options}\n{prompt}").frames) < 3:
            raise RuntimeError("The answer did not stream.")
        return float(kernel.value("_gen.profile.decoding_speed"))

    return run


def timed(kernel: Kernel, line: str) -> Side:
    """The seconds that a line takes in the kernel."""

    def run() -> float:
        kernel.check(f"import time\nbegan = time.perf_counter()\n{line}\ntook = time.perf_counter() - began")
        return float(kernel.value("took"))

    return run


def smol(size: str) -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def exactly(count: int) -> str:
    return f"--seed 0 --min-tokens {count} -n {count}"
