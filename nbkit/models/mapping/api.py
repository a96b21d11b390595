"""A call of `map` from Python: its arguments checked, its rows run, and its progress shown."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from typing import Any

from nbkit.core import checks, interrupts, progress
from nbkit.core.config import GenerationConfig, SamplerConfig, changed_options
from nbkit.core.errors import InputError
from nbkit.core.options import build
from nbkit.core.tables.kinds import table_of
from nbkit.models.client import LLMClient
from nbkit.models.mapping.cluster import RayExecutor
from nbkit.models.mapping.run import MapRun, progress_reporter, unanswered_frame
from nbkit.models.mapping.template import TemplateLike
from nbkit.models.mapping.voting import VoteKey, Voting
from nbkit.views.live import LiveOutput, in_kernel, passing_progress


class MapCall:
    """The keywords are those of `LLM.map`. `key` is the default for `vote_on`, and the rest are `MapRun`'s."""

    def __init__(
        self,
        client: LLMClient,
        frame: Any,
        template: TemplateLike,
        key: VoteKey | None = None,
        taken: Collection[str] = (),
        variables: Mapping[str, Any] | None = None,
        literal: bool = False,
        /,
        *,
        images: Any = None,
        samples: int | None = None,
        vote_on: Any = None,
        checkpoint: str | os.PathLike[str] | None = None,
        executor: str | None = None,
        workers: int | None = None,
        address: str | None = None,
        config: SamplerConfig | None = None,
        **options: Any,
    ) -> None:
        if executor is not None and not (isinstance(executor, str) and executor == "ray"):
            checks.refuse("executor", "'ray' or None", executor)
        if executor is None and (workers is not None or address is not None):
            raise InputError("workers and address are for a cluster. Add executor='ray', or leave them out.")
        checked = build(GenerationConfig, config, options)
        asked = {*options, *(changed_options(config) if config else ())}
        if (voting := Voting.of(samples, vote_on, checked)) and not voting.key:
            voting = Voting(voting.samples, key)
        table = None
        try:
            table = table_of(frame)
            self._run = MapRun(
                client,
                table,
                template,
                checked,
                asked,
                images=images,
                variables=variables,
                literal=literal,
                checkpoint=checkpoint,
                voting=voting,
                taken=taken,
            )
            self._cluster = RayExecutor(self._run, workers, address).run if executor else None
        except KeyboardInterrupt:
            client.last_map = None if table is None else unanswered_frame(table, checked, voting)
            raise
        self.progress = self._run.progress

    @interrupts.watched()
    def run(self) -> Any:
        run, state = self._run, self.progress
        if not in_kernel() or progress.listener() is not None:
            with passing_progress():
                return run.run(progress_reporter(state), self._cluster)
        output, view = LiveOutput(), run.view()
        try:
            with output.showing_progress():
                return run.run(view.ticker(output), self._cluster)
        finally:  # the frame speaks for itself, so the view stays only if it has notes or errors
            stays = state.done and (state.notes or state.caveats() or state.result["error"].notna().any())
            output.finish(view.ended("the model's last_map") if stays else None)
