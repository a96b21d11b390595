"""`%infer`."""

from __future__ import annotations

from IPython.core.magic import magics_class

from nbkit.magics.arguments import Command
from nbkit.magics.declaring import NotebookMagics

INFER = Command("%infer", "", "")


@magics_class
class InferMagics(NotebookMagics):
    pass
