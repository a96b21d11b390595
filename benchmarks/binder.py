"""Replays Binder's build without Docker, and then runs the tutorials in its JupyterLab on one CPU. Linux only.

`python -m benchmarks.binder FOLDER` keeps the build there, and uses it again.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
from playwright.sync_api import expect

from benchmarks.harness import Row
from tests.support.kernel import ROOT
from tests.support.lab import Lab, chromium, jupyter_lab

# What repo2docker installs before it reads environment.yml, less its button for saving to the browser.
_BASE = ["pip", "jupyterlab=4", "notebook=7", "ipywidgets=8", "jupyterhub-singleuser=5", "jupyter-resource-usage=1"]
_NOT_ON_BINDER = "which Binder does not have"
_TEXT_THEN_IMAGE = [
    "%load_ext nbkit\nfrom PIL import Image\npicture = Image.new('RGB', (1600, 1200), 'red')",
    "%%generate -n 16\nWhy is the sky blue?",
    "%unload",
    "%%generate --image picture -n 16\nWhat colour is this?",
]


def _environment(folder: Path) -> dict[str, str]:
    """As in the image, the repository is the home folder, and no cache of the host is in sight."""
    home = folder / "home"
    return {
        "HOME": str(home),
        "PATH": f"{folder / 'env/bin'}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": "",
        "HF_HOME": str(home / ".cache/huggingface"),
        "XDG_CACHE_HOME": str(home / ".cache"),
        "JUPYTER_DATA_DIR": str(home / ".local/share/jupyter"),
        "JUPYTERLAB_WORKSPACES_DIR": str(home / ".jupyter/lab/workspaces"),
    }


def build(folder: Path) -> None:
    home, conda = folder / "home", os.environ.get("CONDA", "micromamba")
    where = ["--quiet", "--yes", "--prefix", str(folder / "env")]
    subprocess.run(["git", "clone", "--quiet", ROOT, home], check=True)
    python = re.findall(r"python=[\d.]+", (home / "binder/environment.yml").read_text())
    subprocess.run([conda, "create", *where, "--override-channels", "-c", "conda-forge", *python, *_BASE], check=True)
    subprocess.run([conda, "env", "update", *where, "--file", home / "binder/environment.yml"], check=True)
    subprocess.run(["binder/postBuild"], cwd=home, env=os.environ | _environment(folder), check=True, stdout=sys.stderr)


def _peak_gb() -> float:
    """The sum of the server's and its children's own peaks, which is no less than the peak of their sum."""
    server = next(child for child in psutil.Process().children() if "jupyterlab" in child.cmdline())
    states = (Path(f"/proc/{each.pid}/status").read_text() for each in [server, *server.children(recursive=True)])
    return sum(int(size) for state in states for size in re.findall(r"VmHWM:\s+(\d+)", state)) * 1024 / 1e9


def _run(lab: Lab, label: str, name: str, cells: list[str] | None = None) -> Row:
    with lab.notebook(name, cells, kernel=True) as notebook:
        start = time.perf_counter()
        notebook.run_all()
        took, peak = time.perf_counter() - start, _peak_gb()
        for cell in notebook.save().cells:
            failed = [
                out for out in cell.get("outputs", []) if out.output_type == "error" or out.get("name") == "stderr"
            ]
            if failed or (cell.cell_type == "code" and cell.source and cell.execution_count is None):
                raise RuntimeError(f"{name} failed at:\n{cell.source}\n{failed}")
    return Row(f"GB at the peak, {label}", [peak], "<= 1.8", f"{took:.0f} s")


def measure(folder: Path) -> Iterator[Row]:
    home, cpu = folder / "home", str(min(os.sched_getaffinity(0)))
    python = ("taskset", "--cpu-list", cpu, str(home / "binder/start"), "python")
    env = _environment(folder) | {"HF_HUB_OFFLINE": "1"}  # so a model that the build did not fetch is an error
    with chromium() as browser, jupyter_lab(home, browser, env, python) as lab:
        with browser.new_context() as context:
            page = context.new_page()
            page.goto(f"{lab.url}/lab?token={lab.token}")
            expect(page.get_by_role("heading", name="First tokens")).to_be_visible()
        for path in sorted(home.glob("notebooks/*.ipynb")):
            if _NOT_ON_BINDER not in path.read_text("utf-8"):
                yield _run(lab, path.stem, f"notebooks/{path.name}")
        yield _run(lab, "a text and then an image in one kernel", "image.ipynb", _TEXT_THEN_IMAGE)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(sys.argv[1] if sys.argv[1:] else scratch).resolve()
        if not (root / "home").exists():
            build(root)
        for row in measure(root):
            print(row, flush=True)
