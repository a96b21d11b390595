"""Run as a script, in a child process: `LLAMA_CPP_FOLDER ARGUMENTS...` runs llama.cpp's converter.

Older checkpoints hold buffers that transformers now computes, and ignores on loading. The converter stops at them.
"""

from __future__ import annotations

import importlib
import json
import re
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

_CONTROL, _USER_DEFINED, _UNUSED = 3, 4, 5  # kinds of token in a GGUF file
_STALE = re.compile(
    r"(\bh\.\d+\.(attn|attn\.attention|crossattention)\.(bias|masked_bias|causal_mask)"
    r"|embeddings\.(position_ids|token_type_ids)|rotary_emb\.(inv_freq|cos_cached|sin_cached))$"
)


def main() -> None:
    sys.path[0] = sys.argv.pop(1)  # in place of this folder, whose modules would hide others
    converter = importlib.import_module("convert_hf_to_gguf")
    base = converter.ModelBase
    all_tensors, stored_settings = base.get_tensors, base.load_hparams
    text = importlib.import_module("conversion.base").TextModel
    sentencepiece = text._create_vocab_sentencepiece

    def tensors(model: Any) -> Iterator[tuple[str, Any]]:
        return (pair for pair in all_tensors(model) if not _STALE.search(pair[0]))

    def settings(*args: Any, **options: Any) -> Any:
        found = stored_settings(*args, **options)
        if found.get("model_type") == "gpt2":  # transformers no longer writes n_ctx, and never read it
            found["n_ctx"] = found["n_positions"]
        return found

    def vocabulary(model: Any) -> Any:
        """transformers 5 saves added tokens only in tokenizer.json, which the converter leaves unread for these."""
        tokens, scores, kinds = sentencepiece(model)
        path = model.dir_model / "tokenizer.json"
        for added in json.loads(path.read_bytes()).get("added_tokens", ()) if path.exists() else ():
            if (at := added["id"]) < len(tokens) and kinds[at] == _UNUSED:
                tokens[at], scores[at] = added["content"].encode(), -1000.0
                kinds[at] = _CONTROL if added["special"] else _USER_DEFINED
        return tokens, scores, kinds

    text._create_vocab_sentencepiece = vocabulary
    base.get_tensors, base.load_hparams = tensors, staticmethod(settings)
    # With mistral-common installed, AutoTokenizer would give a kind of tokenizer that the converter cannot read.
    auto = importlib.import_module("transformers").AutoTokenizer
    auto.from_pretrained = partial(auto.from_pretrained, mistral_format=False)
    converter.main()


if __name__ == "__main__":
    main()
