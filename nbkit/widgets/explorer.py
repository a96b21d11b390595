"""The explorer's Python half: it holds the branches, and answers the page's messages."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import anywidget
import traitlets
from IPython.display import display

from nbkit.core.tokens import Token
from nbkit.decoding.jobs import GenerationJob
from nbkit.models.llm import LLM
from nbkit.results.generation import Generation
from nbkit.results.views.live import FRAME_S
from nbkit.results.views.markup import QUIET, quoted, visible
from nbkit.results.views.scales import SCALES
from nbkit.widgets.lab import SLIDERS, Lab

_OFF = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}


class Explorer(anywidget.AnyWidget):
    """`branches` holds every answer so far, the original first, and `generation` is the one on show."""

    _esm = Path(__file__).with_name("explorer.js")
    _css = Path(__file__).with_name("widgets.css")
    selected = traitlets.Int(0).tag(sync=True)
    # Traits carry the state, and messages the tokens.
    _tree: Any = traitlets.List().tag(sync=True)
    _settings: Any = traitlets.Dict().tag(sync=True)
    _busy = traitlets.Bool(False).tag(sync=True)
    _problem = traitlets.Unicode("").tag(sync=True)

    def __init__(self, llm: LLM, gen: Generation) -> None:
        settings = {name: _OFF[name] if (value := getattr(gen.config, name)) is None else value for name in SLIDERS}
        super().__init__(_tree=[{"parent": None, "at": 0, "label": "original"}], _settings=settings)
        self.branches = [gen]
        self._llm = llm
        self._job: GenerationJob | None = None
        self._lab: tuple[tuple[int, int], Lab] | None = None
        self._latest_lab: object = None
        self._lab_thread = ThreadPoolExecutor(1, "nbkit-lab")
        self.on_msg(self._receive)

    @property
    def generation(self) -> Generation:
        return self.branches[min(self.selected, len(self.branches) - 1)]

    @property
    def parents(self) -> list[tuple[int | None, int]]:
        """For each branch, which one it left, and at which token."""
        return [(node["parent"], node["at"]) for node in self._tree[: len(self.branches)]]

    def show(self) -> None:
        """Display the widget alone."""
        view = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
        display({"application/vnd.jupyter.widget-view+json": view, "text/plain": "nbkit explorer"}, raw=True)

    def _ipython_display_(self, **_: object) -> None:
        self.show()
        # A widget is gone with its kernel, so the answer is also left in a form that survives saving.
        static = self.branches[0].heatmap()
        folded = f"<details><summary style='{QUIET};cursor:pointer'>Original answer</summary>{static.html}</details>"
        display({"text/html": folded, "text/plain": static.text}, raw=True)

    @traitlets.observe("selected")
    def _on_selected(self, _: object) -> None:
        self._send_selected()

    def _receive(self, _: object, message: dict[str, Any], buffers: object) -> None:
        kind = message.get("type")
        if kind == "ready":
            self._send_selected()
        elif kind == "stop" and self._job:
            self._job.cancel()
        elif kind == "branch" and not self._busy:
            self._guarded(lambda: self._branch(message["branch"], message["at"], message["token"]))
        elif kind == "lab":
            self._latest_lab = message
            self._lab_thread.submit(self._guarded, lambda: self._answer_lab(message))

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            self._problem = visible(str(error))

    def _send_selected(self) -> None:
        if self.selected < len(self.branches):
            self._send_tokens(self.selected, self.generation.tokens, 0)
        elif self._job:
            self._send_tokens(self.selected, self._job.tokens, 0)

    def _send_tokens(self, branch: int, tokens: Sequence[Token], start: int) -> None:
        drawn = [[visible(token.text), SCALES["probability"].style(token)] for token in tokens[start:]]
        self.send({"type": "tokens", "branch": branch, "start": start, "tokens": drawn})

    def _branch(self, parent: int, at: int, token: int | str) -> None:
        job = self._llm._start_branch(self.branches[parent], at, token, {})
        text = (
            token
            if isinstance(token, str)
            else self._llm._engine_runner().piece(token).decode(errors="backslashreplace")
        )
        self._job, self._busy, self._problem = job, True, ""
        self._tree = [*self._tree, {"parent": parent, "at": at, "label": quoted(text)[:24]}]
        self.selected = len(self.branches)
        threading.Thread(target=self._follow, args=(job, parent), name="nbkit-explorer", daemon=True).start()

    def _follow(self, job: GenerationJob, parent: int) -> None:
        index, sent = len(self.branches), 0
        while not job.wait(FRAME_S):
            if len(tokens := list(job.tokens)) > sent:
                self._send_tokens(index, tokens, sent)
                sent = len(tokens)
        if job.error:
            self._problem = visible(str(job.error))
        result = job.result()
        if job.error and not result.profile.generated_tokens:
            self.selected, self._tree = parent, self._tree[:-1]
        else:
            self.branches.append(result)
            self._send_tokens(index, result.tokens, max(0, min(sent, len(result.tokens)) - 1))
        self._busy = False

    def _answer_lab(self, message: dict[str, Any]) -> None:
        if message is not self._latest_lab:  # a slider has moved on
            return
        place = message["branch"], message["at"]
        if self._lab is None or self._lab[0] != place:
            self._lab = place, Lab(self._llm, self.branches[place[0]], place[1])
        table = self._lab[1].table({name: message["settings"][name] for name in SLIDERS})
        self.send({"type": "lab", "branch": place[0], "at": place[1], **table})
