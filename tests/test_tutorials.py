"""The stored tutorials read well without a kernel. nbval runs them."""

import json
import re

import nbformat
import pytest

from binder import download, links
from tests.support.kernel import ROOT, Kernel

ADDRESS = "https://github.com/owner/repository"
each_tutorial = pytest.mark.parametrize("path", links.TUTORIALS, ids=lambda path: path.stem)


def code_of(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@each_tutorial
def test_it_is_stored_executed_small_and_clean(path):
    stored, notebook = path.read_text("utf-8"), nbformat.read(path, as_version=4)
    code = code_of(notebook)
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert all(cell.outputs for cell in code if cell.source.startswith("%%"))
    outputs = [output for cell in code for output in cell.outputs]
    assert not [output for output in outputs if output.output_type == "error" or output.get("name") == "stderr"]
    assert len(stored.encode()) < 1.5e6
    assert "jupyter.widget" not in stored
    assert not re.search(r"(?<![\w+/])/(home|root|tmp|Users|work|var)/|site-packages", stored)
    assert notebook.cells[-1].source.count("## Try this") == 1
    for target in re.findall(r"\]\(([^:)]+)\)", "".join(cell.source for cell in notebook.cells)):
        assert (path.parent / target).exists()


@each_tutorial
def test_its_set_up_cell_follows_the_one_address(path):
    stored = path.read_text("utf-8")
    assert links.pointed_at(links.ADDRESS, stored) == stored, "run: python binder/links.py"
    moved = nbformat.reads(links.pointed_at(ADDRESS, stored), as_version=4)
    assert f'source = "git+{ADDRESS}"' in code_of(moved)[0].source


def test_set_up_cells_do_nothing_where_nbkit_is_installed():
    with Kernel(cwd=ROOT / "notebooks") as kernel:
        for path in links.TUTORIALS:
            cell = kernel.check(code_of(nbformat.read(path, as_version=4))[0].source)
            assert not cell.of_type("stream", "display_data")
        assert not kernel.value("'source' in dir()")


def test_links():
    assert links.links(f"{ADDRESS}.git", links.TUTORIALS[0]) == {
        "Binder": "https://mybinder.org/v2/gh/owner/repository/main?labpath=notebooks%2F01-first-tokens.ipynb",
        "Colab": "https://colab.research.google.com/github/owner/repository/blob/main/notebooks/01-first-tokens.ipynb",
    }
    with pytest.raises(ValueError, match="Set ADDRESS"):
        links.links("", links.TUTORIALS[0])


def test_binder_has_every_model_and_opens_the_first_tutorial():
    stored = "".join(path.read_text("utf-8") for path in links.TUTORIALS)
    publishers = "HuggingFaceTB|openai|openai-community|microsoft|sentence-transformers"
    assert set(re.findall(rf"(?:{publishers})/[\w-]+", stored)) == {*download.MODELS}
    workspace = json.loads((ROOT / "binder/workspace.json").read_text())["data"]
    assert workspace["layout-restorer:data"]["main"]["current"] == f"notebook:notebooks/{links.TUTORIALS[0].name}"
