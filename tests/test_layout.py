"""What `make lint` cannot see of the layout. It finds private attributes, but not private imports within a package."""

import ast

from tests.support.kernel import ROOT


def test_no_module_imports_a_private_name():
    imported = [
        (path.name, alias.name)
        for path in ROOT.glob("nbkit/**/*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    ]
    assert imported
    assert [(file, name) for file, name in imported if name.startswith("_") and not name.endswith("__")] == []


def test_every_package_has_its_folder_of_tests():
    packages = {path.parent.name for path in ROOT.glob("nbkit/*/__init__.py")}
    assert packages == {path.parent.name for path in ROOT.glob("tests/*/test_*.py")}
