"""The manual's examples run, each page in one kernel."""

import re

import pytest

from tests.support.kernel import ROOT, Kernel

_EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if _EXAMPLE.search(page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    with Kernel(cwd=tmp_path) as kernel:
        for example in _EXAMPLE.findall(page.read_text()):
            kernel.check(example)
