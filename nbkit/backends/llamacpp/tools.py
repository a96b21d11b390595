"""Run as a script, in a child process: `inspect FILE`, `project FILE MMPROJ` and `quantize FROM TO TYPE THREADS`.

llama.cpp aborts on some malformed files, so the kernel opens none that a child has not opened first.
"""

from __future__ import annotations

import ctypes
import json
import os
import sys
from typing import Any

import llama_cpp as lib


@lib.llama_log_callback  # type: ignore[untyped-decorator]
def _log(level: int, text: bytes, _: object) -> None:
    sys.stdout.buffer.write(text)
    sys.stdout.buffer.flush()


def _without_weights(path: str) -> Any:
    params = lib.llama_model_default_params()
    params.n_gpu_layers = 0
    params.no_alloc = True
    params.load_mode = lib.LLAMA_LOAD_MODE_NONE
    return lib.llama_model_load_from_file(os.fsencode(path), params)


def project(path: str, projector: str) -> int:
    from llama_cpp import mtmd_cpp

    params = mtmd_cpp.mtmd_context_params_default()
    params.use_gpu = params.warmup = False
    return int(not mtmd_cpp.mtmd_init_from_file(os.fsencode(projector), _without_weights(path), params))


def inspect(path: str) -> int:
    """Read everything but the weights, and print the facts that the memory check needs."""
    if not (model := _without_weights(path)):
        return 1

    def meta(key: str) -> str:
        buffer = ctypes.create_string_buffer(256)
        lib.llama_model_meta_val_str(model, key.encode(), buffer, len(buffer))
        return buffer.value.decode(errors="replace")

    architecture = meta("general.architecture")
    width = meta(f"{architecture}.attention.key_length")
    heads = max(1, lib.llama_model_n_head(model))
    width_per_head = int(width) if width.isdigit() else lib.llama_model_n_embd(model) // heads
    kinds = {value: name for name, value in vars(lib).items() if name.startswith("LLAMA_FTYPE_")}
    file_type = meta("general.file_type")
    kind = kinds.get(int(file_type)) if file_type.isdigit() else None
    not_causal = meta(f"{architecture}.attention.causal") == "false" or lib.llama_model_has_encoder(model)
    pools = meta(f"{architecture}.pooling_type") not in ("", "0")
    facts = {
        "weight_bytes": lib.llama_model_size(model),
        "cache_values": 2 * lib.llama_model_n_layer(model) * lib.llama_model_n_head_kv(model) * width_per_head,
        "trained_context": lib.llama_model_n_ctx_train(model),
        "quant": kind and kind.split("_", 3)[-1].lower(),
        "recurrent": lib.llama_model_is_recurrent(model) or lib.llama_model_is_hybrid(model),
        "generates": lib.llama_model_has_decoder(model) and not (not_causal or pools),
    }
    print("\n" + json.dumps(facts))
    return 0


def quantize(source: str, target: str, kind: str, threads: str) -> int:
    params = lib.llama_model_quantize_default_params()
    params.ftype = getattr(lib, f"LLAMA_FTYPE_MOSTLY_{kind.upper()}")
    params.nthread = int(threads)
    return int(lib.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(params)))


if __name__ == "__main__":
    lib.llama_log_set(_log, ctypes.c_void_p())
    lib.llama_backend_init()
    sys.exit(globals()[sys.argv[1]](*sys.argv[2:]))
