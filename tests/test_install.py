"""A plain install, outside the checkout, does the main job."""

import re
import shutil
import subprocess
import sys

import nbformat
import pytest

from tests.support.kernel import ROOT, Kernel
from tests.support.reference import QUESTION

# `make` gives this environment only ipykernel and what a plain install needs.
PYTHON = ROOT / ".venv/plain/bin/python"


def run(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(ROOT, tmp_path / "project", ignore=shutil.ignore_patterns(".*", "__pycache__"))


def wheel(project):
    run(sys.executable, "-m", "build", "--wheel", project)
    return str(next((project / "dist").glob("nbkit_llm-*.whl")))


def git_url(project):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run(*git, *command, cwd=project)
    return f"git+{project.as_uri()}"


@pytest.mark.parametrize("target", [wheel, git_url])
def test_a_tutorials_set_up_cell_installs_it_and_the_main_job_runs(project, target, tmp_path):
    run(PYTHON, "-m", "pip", "uninstall", "-y", "nbkit-llm")
    set_up = nbformat.read(ROOT / "notebooks/01-first-tokens.ipynb", as_version=4).cells[1].source
    with Kernel(PYTHON, cwd=tmp_path) as kernel:
        kernel.check(re.sub(r'(?<=source = )"[^"]*"', repr(target(project)), set_up))
        shutil.rmtree(project)
        kernel.check("%load_ext nbkit\nimport nbkit")
        assert "site-packages" in kernel.value("nbkit.__file__")
        cell = kernel.check(f"%%generate --profile -t 0 -n 8\n{QUESTION}")
        assert "The sky is blue" in cell.text
        assert "anchor-name" in cell.html  # from the stylesheet, which is package data
        assert "pip install llama-cpp-python" in kernel.run("%model --backend llama_cpp").printed("stderr")
