"""The playground's Python half: it holds the chat, and answers the page's messages."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import partial
from typing import Any

import traitlets

from nbkit.core.config import GenerationConfig
from nbkit.core.errors import InputError
from nbkit.core.tokens import StopReason
from nbkit.media.images import open_image
from nbkit.media.prompts import checked_prompt
from nbkit.media.reading import MAX_BYTES
from nbkit.models.base import client_of, open_models
from nbkit.models.chat import Chat
from nbkit.models.inside.variants import at_strengths, steerings_of
from nbkit.models.llm import LLM
from nbkit.results.generation import Generation
from nbkit.views import markup
from nbkit.views.markup import View
from nbkit.views.pictures import thumbnail
from nbkit.views.scales import SCALES
from nbkit.views.streaming import StreamingView, progress_view
from nbkit.widgets.base import Widget, as_shown, script, slider_values
from nbkit.widgets.cell_source import Attachment, cell_source
from nbkit.widgets.model_source import variable_of

_DEFAULTS = {**slider_values(GenerationConfig()), "max_tokens": GenerationConfig.max_tokens, "seed": "", "system": ""}


class Playground(Widget):
    """`chat` is the conversation so far, and `generations` every answer in it."""

    _esm = script("playground")
    _models: Any = traitlets.List().tag(sync=True)
    # HTML, from the views.
    _live = traitlets.Unicode("").tag(sync=True)
    _profile = traitlets.Unicode("").tag(sync=True)
    _thumbnails = traitlets.Unicode("").tag(sync=True)

    def __init__(self, llm: LLM | None) -> None:
        if not (models := _language_models()) or (llm and llm.closed):
            raise InputError("The playground needs a loaded model. Load one with %model or nbkit.load.")
        super().__init__()
        self.chat = Chat()
        self.generations: list[Generation] = []
        self._views: list[View] = []
        self._source: Callable[[], str] = str
        self._upload = bytearray()
        self._waiting: list[Attachment] = []
        self._sent: list[Attachment] = []
        self._numbers: weakref.WeakKeyDictionary[LLM, int] = weakref.WeakKeyDictionary()
        self._counter = itertools.count(1)
        self._llm = llm or models[-1]  # the only one that is kept from being freed
        self._list_models()
        self._settings = {**_DEFAULTS, "model": self._numbers[self._llm]}

    def _handle(self, message: dict[str, Any], buffers: Sequence[memoryview]) -> str | None:
        self._list_models()
        kind = message["type"]
        if kind in ("send", "clear") and self._busy:
            raise InputError("An answer is being generated. Wait for it, or stop it.")
        if kind == "send":
            self._send_message(message["text"], message["settings"])
        elif kind == "upload":
            self._take_piece(message, b"".join(buffers))
        elif kind == "detach":
            self._attach([])
        elif kind == "clear":
            self._clear()
        return self._source() if kind == "copy" else None

    def _list_models(self) -> None:
        listed = []
        for model in _language_models():
            number = self._numbers[model] = self._numbers.get(model) or next(self._counter)
            label = markup.visible(f"{variable_of(model) or number}: {model.info.name} · {model.info.engine}")
            sees = model.capabilities.images is not False
            offers = {"honours": _honoured(model), "sees": sees, "strengths": _strength_sliders(model, number)}
            listed.append({"number": number, "label": label, **offers})
        self._models = listed

    def _chosen(self, number: int | None) -> LLM:
        if not (found := [model for model in _language_models() if self._numbers.get(model) == number]):
            raise InputError("That model has been closed. Pick another, or load one.")
        return found[0]

    def _take_piece(self, message: dict[str, Any], piece: bytes) -> None:
        """A file comes in pieces, since Jupyter's server drops the connection at a message of 10 MB."""
        name, size, limit = message["name"], message["size"], client_of(self._chosen(message["model"])).max_pixels
        if size > MAX_BYTES:
            raise InputError(f"{name}: The limit is {MAX_BYTES:,} bytes, and it has {size:,}. Scale it down.")
        self._upload[message["start"] :] = piece
        if len(self._upload) >= size:
            data, self._upload = self._upload, bytearray()
            try:
                self._attach([*self._waiting, (name, open_image(data, max_pixels=limit))])
            except InputError as error:
                raise InputError(f"{name}: {error}") from None

    def _attach(self, waiting: list[Attachment]) -> None:
        self._waiting = waiting
        self._thumbnails = " ".join(thumbnail(image, 56, name) for name, image in waiting)

    def _send_message(self, text: str, settings: dict[str, Any]) -> None:
        self._llm = llm = self._chosen(settings["model"])
        self._settings, options, attached = settings, _options(llm, settings), self._waiting
        sliders = _strength_sliders(llm, settings["model"])
        client = at_strengths(client_of(llm), [settings.get(each["name"], each["given"]) for each in sliders])
        self._client = client  # dropping a client cancels its answer
        reader = client.reader()  # with this model's limits: an image may have been uploaded for another
        question = {"role": "user", "content": reader.content("The message", [*(image for _, image in attached), text])}
        earlier: Any = checked_prompt(self.chat, None, reader) if self.chat else []
        # One message goes as text, which a base model can take too.
        prompt = [*earlier, question] if earlier or attached else client.check_prompt(text)
        job = client.submit(prompt, client.check_options(options))
        asked = self._asked(text, attached, options.get("system"), client.info.changes)
        view = StreamingView(job.model, SCALES["probability"])

        def draw() -> None:
            self._live = asked.html + (view.of(job.tokens) if job.tokens else progress_view(job.progress())).html

        def finish() -> None:
            result = job.result()
            if not result.answer.strip():
                self._live = asked.html + as_shown(job).heatmap().html if result.tokens else ""
                self._attach([*attached, *self._waiting])
                self.send({"type": "unsent", "text": text})
                stopped = result.stop_reason == StopReason.USER
                cause = "It was stopped before any answer" if stopped else "The model gave no answer"
                raise job.error or InputError(f"{cause}, so the message is back in its box.")
            self.generations.append(result)
            self.chat += [question, {"role": "assistant", "content": result.answer}]
            self._sent += attached
            self._source = partial(cell_source, llm, prompt, options, result, self._sent, client.context)
            self._views += [asked, as_shown(job).heatmap()]
            self._record(self._views)
            self._live, self._profile = "", result.profile._repr_mimebundle_()["text/html"]

        self._attach([])
        self._live = asked.html
        self._follow(job, draw, finish)

    def _asked(self, text: str, attached: list[Attachment], system: str | None, changes: tuple[str, ...]) -> View:
        """The message, under the system prompt and a variant's changes where those differ from the last turn's."""
        before = self.generations[-1].config.system if self.generations else None
        remarks = [] if system == before else [f"System prompt: {system}" if system else "No system prompt"]
        if changes != (self.generations[-1].model.changes if self.generations else ()):
            remarks.append(f"Model: {', '.join(changes) or 'unchanged'}")
        box = f"margin:10px 0 4px;padding:6px 12px;border-radius:8px;background-color:{markup.WASH}"
        pictures = "".join(f"{thumbnail(image, 96, name)} " for name, image in attached)
        said = f"{markup.unstyled('<b>You:</b> ', inline=True)}{pictures}<span>{markup.escape(text)}</span>"
        bubble = markup.block(said, f"{markup.SANS};font-size:13px;line-height:1.5;{box}")
        bubble = f"<blockquote style='margin:0;padding:0;border:0'>{bubble}</blockquote>"  # set apart in an export too
        return View(markup.card(markup.notes(remarks), bubble), markup.visible("\n".join([*remarks, f"> {text}"])))

    def _clear(self) -> None:
        for held in (self.chat, self.generations, self._views, self._sent):
            held.clear()
        self._source, self._live, self._profile = str, "", ""
        self._record([])


def _language_models() -> list[LLM]:
    return [model for model in open_models() if isinstance(model, LLM)]


def _honoured(llm: LLM) -> list[str]:
    return [name for name in _DEFAULTS if name == "max_tokens" or name in llm.capabilities.options]


def _strength_sliders(llm: LLM, number: int) -> list[dict[str, Any]]:
    """One for each steering, to three times its strength either way, in steps that meet both 0 and that strength."""
    sliders = []
    for index, steering in enumerate(steerings_of(client_of(llm))):
        unit = Decimal(f"{abs(steering.strength) or 1:.3g}")
        span = {"min": float(-3 * unit), "max": float(3 * unit), "step": float(unit / 10), "given": steering.strength}
        sliders.append({"name": f"strength_{number}_{index}", "label": f"strength at layer {steering.layer}", **span})
    return sliders


def _options(llm: LLM, settings: dict[str, Any]) -> dict[str, Any]:
    """Those that the model honours, less the empty fields. What is no whole number is left for the model to refuse."""
    options = {name: settings[name] for name in _honoured(llm) if str(settings[name]).strip()}
    for name in options.keys() & {"seed", "max_tokens"}:
        typed = str(options[name]).strip()
        options[name] = int(typed) if typed.isdecimal() and len(typed) < 30 else typed
    return options
