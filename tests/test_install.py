"""A plain install, outside the checkout, does the main job."""

import shutil
import subprocess
import sys

import pytest

from tests.support.kernel import ROOT, Kernel
from tests.support.reference import QUESTION


def run(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder)
    yield folder / "bin" / "python"
    shutil.rmtree(folder)


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(ROOT, tmp_path / "project", ignore=shutil.ignore_patterns(".*", "__pycache__"))


def wheel(project):
    run(sys.executable, "-m", "build", "--wheel", project)
    return next((project / "dist").glob("nbkit_llm-*.whl"))


def git_url(project):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run(*git, *command, cwd=project)
    return f"git+{project.as_uri()}"


@pytest.mark.parametrize("target", [wheel, git_url])
def test_the_main_job_runs(python, project, target, tmp_path):
    run(python, "-m", "pip", "uninstall", "-y", "nbkit-llm")
    run(python, "-m", "pip", "install", "--no-compile", "-c", ROOT / "constraints.txt", target(project), "ipykernel")
    shutil.rmtree(project)
    with Kernel(python, cwd=tmp_path) as kernel:
        kernel.check("%load_ext nbkit\nimport nbkit")
        assert "site-packages" in kernel.value("nbkit.__file__")
        cell = kernel.check(f"%%generate --profile -t 0 -n 8\n{QUESTION}")
        assert "The sky is blue" in cell.text
        assert "anchor-name" in cell.html  # from the stylesheet, which is package data
        assert "pip install llama-cpp-python" in kernel.run("%model --backend llama_cpp").printed("stderr")
