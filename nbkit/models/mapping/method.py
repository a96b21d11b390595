"""`LLM.map`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from nbkit.core import progress
from nbkit.core.config import GenerationConfig, SamplerConfig
from nbkit.models.mapping.answering import Settings
from nbkit.models.mapping.mapper import Mapper
from nbkit.models.signatures import takes_fields_of
from nbkit.results.views.live import passing_progress

if TYPE_CHECKING:
    import pandas as pd


@takes_fields_of(GenerationConfig)
def map_frame(
    self: Any,
    frame: pd.DataFrame,
    template: str,
    *,
    images: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    config: SamplerConfig | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Answer `template` for each row of `frame`, with its `{{column}}`s filled in. The result has the same index."""
    mapper = Mapper(self, frame, template, Settings(options, config), images=images, checkpoint=checkpoint)
    with passing_progress():
        return mapper.run(lambda: progress.report(progress.Progress("Answering", mapper.done, len(mapper.rows))))
