"""The images that wait to go with the playground's next message."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import ipywidgets as ui

from nbkit.core.errors import NbkitError
from nbkit.core.images import open_image
from nbkit.results.views import markup
from nbkit.results.views.pictures import thumbnail

if TYPE_CHECKING:
    from PIL.Image import Image


class Attached:
    """`button` uploads, and `row` shows what is waiting. `limit` gives the most pixels that the model takes."""

    def __init__(self, limit: Callable[[], int | None]) -> None:
        self.images: list[Image] = []
        self.names: list[str] = []
        self._limit = limit
        self.button = ui.FileUpload(
            accept="image/*", multiple=True, description="Image", layout={"width": "104px", "flex": "none"}
        )
        self._shown = ui.HTML()
        self._remove = ui.Button(description="Remove", layout={"width": "80px", "display": "none"})
        self.row = ui.HBox([self._shown, self._remove], layout={"align_items": "center"})
        self.button.observe(self._on_upload, "value")
        self._remove.on_click(lambda _: self.hold([], []))

    def hold(self, images: list[Image], names: list[str], problems: tuple[str, ...] = ()) -> None:
        self.images, self.names = images, names
        pictures = " ".join(thumbnail(image, 56, name) for image, name in zip(images, names, strict=True))
        self._shown.value = pictures + markup.notes(problems)
        self._remove.layout.display = None if images else "none"

    def _on_upload(self, _: object) -> None:
        if not (value := self.button.value):
            return
        by_name = isinstance(value, dict)  # in ipywidgets 7
        files = value.items() if by_name else [(file["name"], file) for file in value]
        images, names, problems = list(self.images), list(self.names), []
        for name, file in files:
            try:
                images.append(open_image(bytes(file["content"]), max_pixels=self._limit()))
                names.append(name)
            except NbkitError as error:
                problems.append(f"{name}: {error}")
        if by_name:
            self.button._counter = 0
        else:
            self.button.value = ()
        self.hold(images, names, tuple(problems))
