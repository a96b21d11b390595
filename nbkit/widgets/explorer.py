"""The explorer's Python half: it holds the branches, and answers the page's messages."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import traitlets

from nbkit.core.errors import InputError
from nbkit.core.tokens import Token
from nbkit.decoding.jobs import GenerationJob
from nbkit.models.base import client_of
from nbkit.models.llm import LLM
from nbkit.results.generation import Generation
from nbkit.views import markup
from nbkit.views.markup import View, quoted, visible
from nbkit.views.scales import SCALES
from nbkit.widgets.base import Widget, as_shown, script, slider_values
from nbkit.widgets.inside import Inside, has_room
from nbkit.widgets.sampling_lab import Lab


class Explorer(Widget):
    """`branches` holds every answer so far, the original first, and `generation` is the one on show."""

    _esm = script("inside", "explorer")
    selected = traitlets.Int(0).tag(sync=True)
    # Traits carry the state, and messages the tokens.
    _tree: Any = traitlets.List().tag(sync=True)
    _unfolded = traitlets.Bool(True).tag(sync=True)

    def __init__(self, llm: LLM, gen: Generation) -> None:
        view = gen.heatmap()
        ending = _ending(gen, view)
        if gen.model.changes != llm.info.changes:
            ending += f"\nThe alternatives, layers and branches are from {llm.info.name} · {visible(llm.info.engine)}."
        original = {"parent": None, "at": 0, "label": "original", "ending": ending}
        super().__init__(_tree=[original], _settings=slider_values(gen.config), _unfolded=has_room(llm, gen))
        self.branches = [gen]
        self._views = [_titled("Original answer", view)]
        self._first_recorded = 0
        self._llm = llm
        self._lab: tuple[tuple[int, int], Lab] | None = None
        self._latest_lab: object = None
        self._lab_thread = ThreadPoolExecutor(1, "nbkit-lab")
        self._inside = Inside(llm, self.send)

    @property
    def generation(self) -> Generation:
        return self.branches[min(self.selected, len(self.branches) - 1)]

    @property
    def parents(self) -> list[tuple[int | None, int]]:
        """For each branch, which one it left, and at which token."""
        return [(node["parent"], node["at"]) for node in self._tree[: len(self.branches)]]

    def show(self) -> None:
        """Display the widget under its original answer, which is therefore left out of the static output."""
        self._display(first=1)

    def close(self) -> None:
        self._inside.move_to(None)
        super().close()

    def _ipython_display_(self, **_: object) -> None:
        self._display(first=0)

    def _display(self, first: int) -> None:
        self._first_recorded = first
        self._record(self._views[first:])
        super()._ipython_display_()

    def _handle(self, message: dict[str, Any], buffers: Sequence[memoryview]) -> None:
        kind = message["type"]
        if kind == "ready":
            self._send_selected()
        elif kind == "select":
            self.selected = min(message["branch"], len(self._tree) - 1)
        elif kind == "inside":
            self._inside.ask(message, self.branches[message["branch"]])
        elif kind == "branch":
            self._branch(message["branch"], message["at"], message["token"])
        elif kind == "lab":
            self._inside.move_to((message["branch"], message["at"]))
            self._latest_lab = message
            self._lab_thread.submit(self._reporting, lambda: self._answer_lab(message))

    @traitlets.observe("selected")
    def _send_selected(self, _: object = None) -> None:
        if self.selected < len(self.branches):
            self._send_tokens(self.selected, self.generation.tokens, 0)
        elif self._job:
            self._send_tokens(self.selected, self._job.tokens, 0)

    @traitlets.observe("selected")
    def _leave_token(self, _: object) -> None:
        self._inside.move_to(None)

    def _send_tokens(self, branch: int, tokens: Sequence[Token], start: int) -> None:
        drawn = [[visible(token.text), SCALES["probability"].style(token)] for token in tokens[start:]]
        self.send({"type": "tokens", "branch": branch, "start": start, "tokens": drawn})

    def _branch(self, parent: int, at: int, token: int | str) -> None:
        if self._busy:
            raise InputError("Another branch is being generated. Wait for it, or stop it.")
        self._inside.move_to(None)
        client = client_of(self._llm)
        job = client.start_branch(self.branches[parent], at, token, {})
        piece = token if isinstance(token, str) else client.engine_runner().piece(token)
        text = piece if isinstance(piece, str) else piece.decode(errors="backslashreplace")
        index, sent = len(self.branches), 0

        def draw() -> None:
            nonlocal sent
            if len(tokens := list(job.tokens)) > sent:
                self._send_tokens(index, tokens, sent)
                sent = len(tokens)

        self._job = job
        self._tree = [*self._tree, {"parent": parent, "at": at, "label": quoted(text)[:24], "ending": ""}]
        self.selected = index
        self._follow(job, draw, lambda: self._keep(job))

    def _keep(self, job: GenerationJob) -> None:
        *others, node = self._tree
        result, index, parent = job.result(), len(others), node["parent"]
        if job.error and not result.profile.generated_tokens:
            self.selected, self._tree = parent, others
            raise job.error
        shown = as_shown(job)
        view, source = shown.heatmap(), f"branch {parent}" if parent else "the original"
        self.branches.append(result)
        self._views.append(_titled(f"Branch {index}, from {source} at token {node['at']}: {node['label']}", view))
        self._send_tokens(index, result.tokens, 0)
        self._tree = [*others, {**node, "ending": _ending(shown, view)}]
        self._record(self._views[self._first_recorded :])

    def _answer_lab(self, message: dict[str, Any]) -> None:
        if message is not self._latest_lab:  # a slider has moved on
            return
        place = message["branch"], message["at"]
        if self._lab is None or self._lab[0] != place:
            self._lab = place, Lab(self._llm, self.branches[place[0]], place[1])
        table = self._lab[1].table({name: message["settings"][name] for name in self._settings})
        self.send({"type": "lab", "branch": place[0], "at": place[1], **table})


def _ending(gen: Generation, view: View) -> str:
    """An answer's notes, and its footer, which says why it ended."""
    return "\n".join([*map(visible, gen.notes), view.text.splitlines()[-1]])


def _titled(title: str, view: View) -> View:
    heading = markup.block(f"<b>{markup.escape(title)}</b>", f"{markup.SMALL};margin-top:10px")
    return View(heading + view.html, f"{title}\n{view.text}")
