"""The manual's examples run."""

import re

import pytest

from nbkit.engines.capability_table import capability_table
from nbkit.engines.registry import backends
from tests.support.kernel import ROOT, Kernel

_EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if _EXAMPLE.search(page.read_text())]
# Leaves no variable, model, magic or setting for the next page to lean on.
_FORGET = """
%load_ext nbkit
%unload
%reset -f
manager = get_ipython().magics_manager
get_ipython().configurables[:] = [each for each in get_ipython().configurables if "nbkit" not in type(each).__module__]
for magics in (manager.registry, *manager.magics.values()):
    for name in [name for name, value in magics.items() if "nbkit" in (getattr(value, "__module__", None) or "")]:
        del magics[name]
get_ipython().extension_manager.loaded.discard("nbkit")
get_ipython().config.pop("NbkitMagics", None)
%reset -f
"""


@pytest.fixture(scope="module")
def kernel():
    """One for all the pages, since importing torch takes longer than most of them."""
    with Kernel() as running:
        yield running


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(kernel, page, tmp_path):
    kernel.check(f"import os\nos.chdir({str(tmp_path)!r})\n{_FORGET}")
    assert not kernel.run("%model").ok
    for example in _EXAMPLE.findall(page.read_text()):
        kernel.check(example)


def test_the_capability_table_is_what_the_backends_declare():
    page = (ROOT / "docs/engines.md").read_text()
    head, *rows = (f"| {' | '.join(row)} |" for row in capability_table())
    table = "\n".join([head, "|---" * 10 + "|", *rows])
    assert table in page, f"docs/engines.md should have:\n{table}"
    for name, entry in backends().items():
        assert re.search(rf"^\| `{name}` \|.*\| {entry.untried} \|$", page, re.MULTILINE)
