"""Draws the README's picture, in a real JupyterLab with a real model."""

from __future__ import annotations

import tempfile
from pathlib import Path

from tests.support.lab import chromium, jupyter_lab
from tests.support.reference import QUESTION, SMOL

CELLS = [f"%load_ext nbkit\n%model {SMOL}", f"%%generate --profile -t 0 -n 48\n{QUESTION}"]


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        chromium() as browser,
        jupyter_lab(Path(folder), browser) as lab,
        lab.notebook("nbkit.ipynb", [*CELLS, ""], scale=1.5) as notebook,
    ):
        notebook.run(0, 1)
        notebook.output(1).locator(".main-svg").first.wait_for()
        notebook.cell(2).click()
        notebook.output(1).locator("span[title]", has_text="process").first.hover()
        notebook.page.screenshot(path=Path(__file__).with_suffix(".png"), clip=notebook.cell(1).bounding_box())


if __name__ == "__main__":
    main()
