"""How many CPU threads a model runs on."""

from __future__ import annotations

from nbkit.backends.registry import BuiltIn, backends
from nbkit.core import machine
from nbkit.models.llm import LLM


def threads_of(llm: LLM) -> tuple[int | None, int | None]:
    """For decoding and for prefill. They are unknown where nbkit does not set them: on MLX, a server or a plugin."""
    entry = backends().get(llm.info.backend)
    if llm._loaded_as is None or not isinstance(entry, BuiltIn) or "n_threads" not in entry.options:
        return None, None
    config, usual = llm._loaded_as[1], machine.cpu_count()
    if entry.name == "transformers":
        from nbkit.backends.hf.engine import _USUAL_THREADS

        usual = min(usual, _USUAL_THREADS)
    decoding = config.n_threads or usual
    return decoding, config.n_threads_batch or decoding
