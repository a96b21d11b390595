"""The manual's examples run, each page in one kernel."""

import re

import pytest

from nbkit.backends.capabilities import capability_table
from nbkit.backends.registry import backends
from tests.support.kernel import ROOT, Kernel

_EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if _EXAMPLE.search(page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    with Kernel(cwd=tmp_path) as kernel:
        for example in _EXAMPLE.findall(page.read_text()):
            kernel.check(example)


def test_the_capability_table_is_what_the_backends_declare():
    page = (ROOT / "docs/engines.md").read_text()
    head, *rows = (f"| {' | '.join(row)} |" for row in capability_table())
    table = "\n".join([head, "|---" * 9 + "|", *rows])
    assert table in page, f"docs/engines.md should have:\n{table}"
    for name, entry in backends().items():
        assert re.search(rf"^\| `{name}` \|.*\| {entry.untried} \|$", page, re.MULTILINE)
