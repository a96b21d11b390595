"""`%%generate --occlusion`."""

from __future__ import annotations

import re

from nbkit.core import checks
from nbkit.core.messages import Prompt, media_in
from nbkit.magics.arguments import Flag
from nbkit.magics.cell import Cell
from nbkit.models.client import LLMClient
from nbkit.models.occlusion import GRID, MAX_CELLS_A_SIDE, occlude
from nbkit.results.generation import Generation
from nbkit.views.live import LiveOutput
from nbkit.views.occlusion import occlusion_view


def _grid(text: str) -> tuple[int, int]:
    name = "--occlusion's grid"
    if not (sides := re.fullmatch(r"(\d{1,9})(?:x(\d{1,9}))?", text)):
        checks.refuse(name, "the cells a side, such as 6, or rows and columns, such as 3x5", text)
    rows, columns = (checks.whole(name, int(side or sides[1]), 1, MAX_CELLS_A_SIDE) for side in sides.groups())
    return rows, columns


OCCLUSION = Flag(
    "--occlusion",
    f"Map where in the cell's first image the answer came from. A grid may follow: 6, or 3x5. Default: {GRID}.",
    _grid,
    value=GRID,
    optional=r"[-+]?\d[\d.,x*\N{MULTIPLICATION SIGN}]*",
)


def show_occlusion(cell: Cell, client: LLMClient, grid: object, prompt: Prompt, answer: Generation) -> None:
    """Of the first image of the prompt's last turn, or else of its very first."""
    in_last_turn = len(media_in(prompt[-1:], "image"))
    output = LiveOutput()
    occlusion = occlude(client, answer, grid, -in_last_turn % len(answer.images), output)
    cell.variables["_occlusion"] = occlusion
    output.finish(occlusion_view(occlusion))
