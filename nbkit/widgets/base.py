"""What both widgets share: answering the page, working in the background, and leaving a record that is saved."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import anywidget
import traitlets
from IPython.display import display, update_display

from nbkit.core.config import DRAW_OPTIONS, SamplerConfig
from nbkit.core.options import options_of
from nbkit.decoding.jobs import GenerationJob
from nbkit.results.generation import Generation
from nbkit.views import markup
from nbkit.views.live import FRAME_S
from nbkit.views.markup import View, visible

_FOLDER = Path(__file__).parent
SLIDERS: list[dict[str, Any]] = [
    {"name": name, "min": option.bounds[0], "max": option.slider[0], "step": option.slider[1]}
    for name, option in options_of(SamplerConfig).items()
    if name in DRAW_OPTIONS and option.slider
]


def slider_values(config: SamplerConfig) -> dict[str, Any]:
    """Where the sliders stand for a config."""
    values = {slider["name"]: getattr(config, slider["name"]) for slider in SLIDERS}
    if config.temperature is not None:  # marimo cannot send the default, which is of a subclass
        values["temperature"] = float(config.temperature)
    return {name: options_of(SamplerConfig)[name].off if value is None else value for name, value in values.items()}


def script(*names: str) -> str:
    """A widget's module. anywidget takes one file, so the shared parts go before it."""
    return "\n".join((_FOLDER / f"{part}.js").read_text(encoding="utf-8") for part in ("page", "saving", *names))


def as_shown(job: GenerationJob) -> Generation:
    """An answer with any error among its notes, and without the media, which are shown once, with the prompt."""
    result = job.result()
    return replace(result, images=[], audio=[], notes=(*result.notes, *([str(job.error)] if job.error else [])))


class Widget(anywidget.AnyWidget):
    """It is displayed as two static outputs: a place for the live widget, and the record of what was made in it.

    The page hides the record while the widget is live. See saving.js for how the notebook comes to hold only these.
    """

    _css = _FOLDER / "widgets.css"
    _outputs: Any = traitlets.Dict().tag(sync=True)
    _sliders: Any = traitlets.List(SLIDERS).tag(sync=True)
    _settings: Any = traitlets.Dict().tag(sync=True)
    _busy = traitlets.Bool(False).tag(sync=True)
    _job: GenerationJob | None = None
    _follower: threading.Thread | None = None
    _displayed = False

    def __init__(self, **state: Any) -> None:
        mark, kind = f"nbkit-{secrets.token_hex(6)}", type(self).__name__
        caption = View(markup.notes([f"{kind}, not running"]), f"nbkit {kind.lower()}")
        outputs = {"place": _output(f"{mark}-place", [caption]), "record": _output(f"{mark}-record", [])}
        super().__init__(_outputs=outputs, **state)
        self.on_msg(self._receive)

    def close(self) -> None:
        """Stop generating, and leave only the static output."""
        if self._job and self._follower:
            self._job.cancel()
            self._follower.join()
        if self.comm is not None:
            self._update("place")
        super().close()
        self.__dict__.pop("_ipython_display_", None)  # ipywidgets 7 sets it to None

    def __del__(self) -> None:
        """An open widget is collected only as Python exits, when there is no output left to update."""

    def _ipython_display_(self, **_: object) -> None:
        live = None if self.comm is None else self._repr_mimebundle_()
        for part, output in self._outputs.items():
            data, metadata = live if live and part == "place" else ({}, {})
            mark = output["metadata"]
            display({**data, **output["data"]}, metadata={**metadata, **mark}, raw=True, display_id=mark["nbkit"])
        self._displayed = True
        self.send({"type": "displayed"})

    def _record(self, views: Sequence[View]) -> None:
        self._outputs = {**self._outputs, "record": _output(self._outputs["record"]["metadata"]["nbkit"], views)}
        self._update("record")

    def _update(self, part: str) -> None:
        if self._displayed:
            data, metadata = self._outputs[part]["data"], self._outputs[part]["metadata"]
            update_display(data, metadata=metadata, raw=True, display_id=metadata["nbkit"])

    def _handle(self, message: dict[str, Any], buffers: Sequence[memoryview]) -> object:
        """Do what the page asks. What this returns or raises goes back to it."""
        raise NotImplementedError

    def _receive(self, _: object, message: dict[str, Any], buffers: Sequence[memoryview]) -> None:
        try:
            if message["type"] == "stop" and self._job:
                self._job.cancel()
            reply = {"value": self._handle(message, buffers)}
        except Exception as error:
            reply = {"problem": described(error)}
        self.send({"type": "reply", "id": message.get("id"), **reply})

    def _reporting(self, action: Callable[[], None]) -> None:
        """For work on another thread, whose errors no cell would show."""
        try:
            action()
        except Exception as error:
            self.send({"type": "problem", "problem": described(error)})

    def _follow(self, job: GenerationJob, draw: Callable[[], None], finish: Callable[[], None]) -> None:
        """Call `draw` for each frame of the job, and `finish` at its end, in the background."""

        def watch() -> None:
            while not job.wait(FRAME_S):
                draw()
            finish()

        def run() -> None:
            self._reporting(watch)
            self._busy = False

        self._job, self._busy = job, True
        self._follower = threading.Thread(target=run, name="nbkit-widget", daemon=True)
        self._follower.start()


def _output(mark: str, views: Sequence[View]) -> dict[str, Any]:
    """The mark finds an output both on the page, as a class, and in the notebook, as metadata."""
    html = f"<div class='{mark}'>{''.join(view.html for view in views)}</div>" if views else ""
    bundle = View(html, "\n\n".join(view.text for view in views))._repr_mimebundle_()
    return {"data": bundle, "metadata": {"nbkit": mark}}


def described(error: Exception) -> str:
    return visible(str(error) or type(error).__name__)
