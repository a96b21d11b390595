"""`LLM.map`."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbkit.core import checks, interrupts, progress
from nbkit.core.config import GenerationConfig, SamplerConfig
from nbkit.core.errors import InputError
from nbkit.models.mapping.answering import Settings
from nbkit.models.mapping.cluster import RayExecutor
from nbkit.models.mapping.mapper import Mapper, unanswered_frame
from nbkit.models.mapping.view import MapView, duration
from nbkit.models.signatures import takes_fields_of
from nbkit.results.views.live import LiveOutput, in_kernel, passing_progress

if TYPE_CHECKING:
    import pandas as pd


@takes_fields_of(GenerationConfig)
@interrupts.watched()
def map_frame(
    self: Any,
    frame: pd.DataFrame,
    template: str,
    *,
    images: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    executor: str | None = None,
    workers: int | None = None,
    address: str | None = None,
    config: SamplerConfig | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Answer `template` for each row of `frame`, with each `{{column}}` filled in. The result has the same index.

    A row that fails has its cause in `error`. `images` names the columns that hold paths or URLs of pictures.
    With `checkpoint`, rows go to that file as they finish, and the same call later does only the rest.
    `executor="ray"` runs it on `workers` copies of the model: on the cluster at `address`, or on a local one.
    """
    if executor is not None and not (isinstance(executor, str) and executor == "ray"):
        checks.refuse("executor", "'ray' or None", executor)
    if executor is None and (workers is not None or address is not None):
        raise InputError("workers and address are for a cluster. Add executor='ray', or leave them out.")
    settings = Settings(options, config)
    try:
        mapper = Mapper(self, frame, template, settings, images=images, checkpoint=checkpoint)
        cluster = RayExecutor(mapper, workers, address) if executor else None
    except KeyboardInterrupt:
        self.last_map = unanswered_frame(frame, settings)
        raise
    if in_kernel() and progress.listener() is None:
        return _watched(mapper, cluster)
    with passing_progress():
        return mapper.run(_reporter(mapper), cluster)


def _watched(mapper: Mapper, cluster: RayExecutor | None) -> pd.DataFrame:
    """The frame speaks for itself, so the view stays only if there is something to say."""
    output, view = LiveOutput(), MapView(mapper)
    try:
        with output.showing_progress():
            return mapper.run(view.ticker(output), cluster)
    finally:
        stays = mapper.done and (mapper.notes or mapper.result["error"].notna().any())
        output.finish(view.ended("the model's last_map") if stays else None)


def _reporter(mapper: Mapper) -> Callable[[], None]:
    reported = None

    def report() -> None:
        nonlocal reported
        total, state = len(mapper.rows), (mapper.stage, mapper.done * 200 // len(mapper.rows), int(mapper.elapsed_s()))
        if state != reported:
            reported, left = state, mapper.left_s()
            remark = mapper.stage or (left is not None and f"about {duration(left)} left")
            label = f"Answering {total:,} rows" + (f", {remark}" if remark else "")
            progress.report(progress.Progress(label, mapper.done, total))

    return report
