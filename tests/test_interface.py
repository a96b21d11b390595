"""Every name, keyword and flag of 0.1.0 is still there. That release listed them in interface.json."""

import inspect
import json
import pkgutil
import re

import pytest

from tests.support.kernel import ROOT, Kernel

RELEASED = json.loads((ROOT / "tests/data/0.1.0/interface.json").read_text())
MAGICS = [name for name in RELEASED if name.startswith("%")]


def lacking(name):
    """What is gone of a name and its arguments."""
    owner, _, last = name.rpartition(".")
    holder = pkgutil.resolve_name(owner)
    if not hasattr(holder, last):
        return [] if last in getattr(holder, "__dataclass_fields__", ()) else [name]
    now = list(inspect.signature(getattr(holder, last)).parameters) if RELEASED[name] else []
    return [f"{name}({argument}=)" for argument in RELEASED[name] if argument not in now]


def test_names_and_keywords():
    assert [gone for name in RELEASED if name not in MAGICS for gone in lacking(name)] == []


@pytest.fixture(scope="module")
def kernel():
    with Kernel() as running:
        running.check("%load_ext nbkit")
        yield running


@pytest.mark.parametrize("magic", MAGICS)
def test_flags(kernel, magic):
    """A magic's help is made from the table that parses its line."""
    kind = "cell" if magic.startswith("%%") else "line"
    described = kernel.value(f"get_ipython().find_magic({magic.lstrip('%')!r}, {kind!r}).__doc__")
    assert set(RELEASED[magic]) <= set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", described))
