"""`%bench`."""

from __future__ import annotations

from IPython.core.magic import magics_class

from nbkit.magics.arguments import Command
from nbkit.magics.declaring import NotebookMagics

BENCH = Command("%bench", "", "")


@magics_class
class BenchMagics(NotebookMagics):
    pass
