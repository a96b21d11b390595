"""`%model` and `%unload`."""

from __future__ import annotations

from IPython.core.magic import magics_class

from nbkit.magics import listing
from nbkit.magics.commands import MODEL, UNLOAD
from nbkit.magics.declaring import NotebookMagics, magic
from nbkit.magics.variables import resolve
from nbkit.magics.watching import cell_output
from nbkit.models.base import open_models


@magics_class
class ModelMagics(NotebookMagics):
    @magic(MODEL)
    def load_model(self, line: str) -> None:
        with cell_output() as output:
            names, options = MODEL.parse(line)
            if not names and not options:
                output.finish(listing.listing_view(self.shelf))
                return
            variable = options.pop("as", None)
            resolve(options, self._shell.user_ns)
            if names or "task" in options:
                current = self.shelf.open(names[0] if names else None, options)
            elif latest := self.shelf.latest():
                current = self.shelf.vary(latest, options)
            elif not options and (loaded := open_models()):  # from Python
                current = loaded[-1]
            else:
                current = self.shelf.open(self.settings.default_source(), options)
            self.shelf.choose(current)
            if variable:
                self._shell.user_ns[variable] = current
            output.finish(listing.ready_view(current, variable))

    @magic(UNLOAD)
    def unload(self, line: str) -> None:
        with cell_output() as output:
            names, _ = UNLOAD.parse(line)
            freed = ", ".join(model.info.name for model in self.shelf.unload(names[0] if names else None))
            output.finish(listing.line_view(f"Unloaded {freed}." if freed else "No model is loaded."))
