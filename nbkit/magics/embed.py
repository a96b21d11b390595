"""`%%embed`."""

from __future__ import annotations

from IPython.core.magic import magics_class

from nbkit.magics.arguments import Command
from nbkit.magics.declaring import NotebookMagics

EMBED = Command("%%embed", "", "")


@magics_class
class EmbedMagics(NotebookMagics):
    pass
