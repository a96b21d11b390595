"""Run as a script, in a child process: `LLAMA_CPP_FOLDER ARGUMENTS...` runs llama.cpp's converter.

Older checkpoints hold buffers that transformers now computes, and ignores on loading. The converter stops at them.
"""

from __future__ import annotations

import importlib
import re
import sys
from collections.abc import Iterator
from typing import Any

_STALE = re.compile(
    r"(\bh\.\d+\.(attn|attn\.attention|crossattention)\.(bias|masked_bias|causal_mask)"
    r"|embeddings\.(position_ids|token_type_ids)|rotary_emb\.(inv_freq|cos_cached|sin_cached))$"
)


def main() -> None:
    sys.path[0] = sys.argv.pop(1)  # in place of this folder, whose modules would hide others
    converter = importlib.import_module("convert_hf_to_gguf")
    base = converter.ModelBase
    all_tensors, stored_settings = base.get_tensors, base.load_hparams

    def tensors(model: Any) -> Iterator[tuple[str, Any]]:
        return (pair for pair in all_tensors(model) if not _STALE.search(pair[0]))

    def settings(*args: Any, **options: Any) -> Any:
        found = stored_settings(*args, **options)
        if found.get("model_type") == "gpt2":  # transformers no longer writes n_ctx, and never read it
            found["n_ctx"] = found["n_positions"]
        return found

    base.get_tensors, base.load_hparams = tensors, staticmethod(settings)
    converter.main()


if __name__ == "__main__":
    main()
