"""`make notebooks`: runs the tutorials, and stores them fit to be read without a kernel."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[1] / "notebooks"
WIDGET = "application/vnd.jupyter.widget-view+json"
METADATA = {
    "kernelspec": {"display_name": "Python 3 (ipykernel)", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}


def is_stored(output: dict[str, Any]) -> bool:
    """A widget is only an error message without its kernel, and a progress bar leaves an empty output."""
    data = output.get("data")
    return data is None or (WIDGET not in data and any(data.values()))


def execute(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, record_timing=False, store_widget_state=False).execute(cwd=FOLDER)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if is_stored(output)]
    notebook.metadata = METADATA
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for start in sys.argv[1:] or [""]:
        for tutorial in sorted(FOLDER.glob(f"{start}*.ipynb")):
            print(tutorial.name, flush=True)
            execute(tutorial)
