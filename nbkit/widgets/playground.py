"""A chat with sampler controls."""

from __future__ import annotations

import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets as ui
import traitlets
from IPython import get_ipython

from nbkit.core.config import GenerationConfig
from nbkit.core.errors import InputError, NbkitError
from nbkit.core.parts import text_of
from nbkit.decoding.jobs import GenerationJob
from nbkit.models.base import open_models
from nbkit.models.chat import Chat
from nbkit.models.llm import LLM
from nbkit.results.generation import Generation
from nbkit.results.views import markup
from nbkit.results.views.live import FRAME_S
from nbkit.results.views.pictures import thumbnail
from nbkit.results.views.scales import SCALES
from nbkit.results.views.streaming import StreamingView, progress_view
from nbkit.widgets.attaching import Attached
from nbkit.widgets.cell_source import cell_source

_DEFAULT = GenerationConfig()
_WIDE = {"width": "auto", "flex": "1 1 auto"}


class CopyButton(anywidget.AnyWidget):
    _esm = Path(__file__).with_name("copy.js")
    _css = Path(__file__).with_name("widgets.css")
    text = traitlets.Unicode("").tag(sync=True)


class Playground(ui.VBox):  # type: ignore[misc]
    """`chat` is the conversation so far, and `generations` every answer in it."""

    def __init__(self, llm: LLM | None) -> None:
        if not (models := _language_models()) or (llm and llm.closed):
            raise InputError("The playground needs a loaded model. Load one with %model or nbkit.load.")
        self.chat = Chat()
        self.generations: list[Generation] = []
        self._job: GenerationJob | None = None
        self._picker = ui.Dropdown(
            description="model", options=_labelled(models), value=llm or models[-1], layout=_WIDE
        )
        self._system = ui.Textarea(description="system", placeholder="A system prompt (optional)", rows=1, layout=_WIDE)
        look = {"layout": {"width": "290px"}, "style": {"description_width": "85px"}}
        self._sliders = {
            "temperature": ui.FloatSlider(
                _DEFAULT.temperature, min=0, max=2, step=0.05, description="temperature", **look
            ),
            "top_k": ui.IntSlider(_DEFAULT.top_k, min=0, max=100, description="top-k", **look),
            "top_p": ui.FloatSlider(_DEFAULT.top_p, min=0, max=1, step=0.01, description="top-p", **look),
            "min_p": ui.FloatSlider(_DEFAULT.min_p, min=0, max=1, step=0.01, description="min-p", **look),
            "max_tokens": ui.IntSlider(_DEFAULT.max_tokens, min=1, max=4096, description="max tokens", **look),
        }
        self._seed = ui.Text(description="seed", placeholder="drawn for each answer", **look)
        self._history, self._live, self._profile, self._copy = ui.HTML(), ui.HTML(), ui.HTML(), CopyButton()
        self._message = ui.Textarea(placeholder="Your message", rows=2, layout=_WIDE)
        small = {"layout": {"width": "72px", "flex": "none"}}
        self._send = ui.Button(description="Send", button_style="primary", **small)
        self._stop = ui.Button(description="Stop", disabled=True, **small)
        self._clear = ui.Button(description="Clear", **small)
        self._attached = Attached(lambda: self._picker.value._max_pixels)
        self._files: list[str] = []
        self._send.on_click(self._on_send)
        self._stop.on_click(lambda _: self._job and self._job.cancel())
        self._clear.on_click(self._on_clear)
        self._picker.observe(self._offer_what_it_honours, "value")
        self._offer_what_it_honours()
        controls = ui.Box([*self._sliders.values(), self._seed], layout={"flex_flow": "row wrap"})
        entry = ui.HBox([self._message, self._attached.button, self._send, self._stop, self._clear])
        # Of a fixed height, so that Stop holds still; reversed, so that it keeps to its end.
        pane = {
            "height": "340px",
            "flex_flow": "column-reverse",
            "overflow": "auto",
            "margin": "4px 2px",
            "padding": "0 8px",
        }
        transcript = ui.Box([self._live, self._history], layout={**pane, "border": f"1px solid {markup.RULE}"})
        self._live.layout.flex = self._history.layout.flex = "none"
        parts = [ui.HBox([self._picker]), ui.HBox([self._system]), controls, transcript, self._attached.row, entry]
        super().__init__([*parts, self._profile, self._copy], layout={"max_width": "900px"})

    def _offer_what_it_honours(self, _: object = None) -> None:
        if llm := self._picker.value:
            for name, control in {**self._sliders, "seed": self._seed, "system": self._system}.items():
                control.disabled = name != "max_tokens" and name not in llm.capabilities.options
            self._attached.button.layout.display = "none" if llm.capabilities.images is False else None

    def _options(self) -> dict[str, Any]:
        options = {name: round(slider.value, 4) for name, slider in self._sliders.items() if not slider.disabled}
        if (seed := self._seed.value.strip()) and not self._seed.disabled:
            options["seed"] = int(seed) if seed.isdecimal() and len(seed) < 30 else seed
        if self._system.value.strip() and not self._system.disabled:
            options["system"] = self._system.value
        return options

    def _on_send(self, _: object) -> None:
        llm, text = self._picker.value, self._message.value
        images, names = self._attached.images, self._attached.names
        if self._job or not (text.strip() or images):
            return
        options = self._options()
        try:
            content = llm._reader().content("The message", [*images, text])
            messages = [*self.chat, {"role": "user", "content": content}]
            # One message goes as text, which a base model can take too.
            self._job = llm._start_generating(messages if self.chat or images else text, options)
        except NbkitError as error:
            self._live.value = markup.notes([str(error)])
            self._refresh_models()
            return
        self._set_busy(True)
        self._message.value = ""
        self._attached.hold([], [])
        following = (llm, messages, options, images, names)
        threading.Thread(target=self._follow, args=following, name="nbkit-playground", daemon=True).start()

    def _follow(
        self, llm: LLM, messages: list[dict[str, Any]], options: dict[str, Any], images: list[Any], names: list[str]
    ) -> None:
        job, text = self._job, text_of(messages[-1]["content"])
        asked = _bubble(text, images)
        assert job is not None
        view = StreamingView(job.model, SCALES["probability"])
        while not job.wait(FRAME_S):
            self._live.value = asked + (view.of(job.tokens) if job.tokens else progress_view(job.progress())).html
        result = job.result()
        if result.tokens:
            self.generations.append(result)
            self.chat += [messages[-1], {"role": "assistant", "content": result.answer}] if result.answered else []
            self._history.value += asked + replace(result, images=[]).heatmap().html
            self._profile.value = result.profile._repr_mimebundle_()["text/html"]
            seeded = options if result.seed is None else {**options, "seed": result.seed}
            self._copy.text = cell_source(_variable_of(llm), llm.info, messages, seeded, [*self._files, *names])
            self._files += names if result.answered else []
        else:
            self._message.value = self._message.value or text
            self._attached.hold([*images, *self._attached.images], [*names, *self._attached.names])
        self._live.value = markup.notes([str(job.error)] if job.error else [])
        self._job = None
        self._refresh_models()
        self._set_busy(False)

    def _on_clear(self, _: object) -> None:
        self.chat.clear()
        self.generations.clear()
        self._files.clear()
        self._history.value = self._live.value = self._profile.value = self._copy.text = ""
        self._refresh_models()

    def _refresh_models(self) -> None:
        models, chosen = _language_models(), self._picker.value
        if models and models != [model for _, model in self._picker.options]:
            self._picker.options = _labelled(models)
            self._picker.value = chosen if chosen in models else models[-1]

    def _set_busy(self, busy: bool) -> None:
        self._send.disabled = self._clear.disabled = busy
        self._stop.disabled = not busy


def _language_models() -> list[LLM]:
    return [model for model in open_models() if isinstance(model, LLM)]


def _labelled(models: list[LLM]) -> list[tuple[str, LLM]]:
    return [
        (f"{_variable_of(model) or number}: {model.info.name} · {model.info.engine}", model)
        for number, model in enumerate(models, 1)
    ]


def _variable_of(llm: LLM) -> str | None:
    variables = dict(getattr(get_ipython(), "user_ns", {}))
    return next((name for name, value in variables.items() if value is llm and not name.startswith("_")), None)


def _bubble(text: str, images: list[Any]) -> str:
    style = f"{markup.SANS};font-size:13px;line-height:1.5;margin:10px 0 4px;padding:6px 12px;border-radius:8px"
    pictures = "".join(f"{thumbnail(image, 96)} " for image in images)
    return markup.block(pictures + markup.escape(text), f"{style};background-color:{markup.WASH}")
