"""A script for `Child`: the calls into llama.cpp that may crash, or that cannot be interrupted. Failure is an exit.

llama.cpp aborts on some malformed files, so the kernel opens none that a child has not opened first. Some builds die
in their first matrix product, so a child also tries the file's tensor types, in a tiny model of its own.
"""

from __future__ import annotations

import ctypes
import importlib.util
import itertools
import math
import os
import re
import struct
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

# Only the bindings: the package's __init__ would import NumPy, Jinja and more, which take longer than the work here.
if "llama_cpp" not in sys.modules and (_package := importlib.util.find_spec("llama_cpp")):
    sys.modules["llama_cpp"] = importlib.util.module_from_spec(_package)

from llama_cpp import llama_cpp as lib

if TYPE_CHECKING:
    from nbkit.processes.parent import Parent

_WIDTH = 256  # a multiple of every type's block, and of every repacked tile
_PROMPT = 37  # whole tiles and a remainder; one token takes other kernels
_MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
_logged: list[bytes] = []


@lib.llama_log_callback  # type: ignore[untyped-decorator]
def _log(level: int, text: bytes, _: object) -> None:
    _logged.append(text)
    sys.stdout.buffer.write(text)
    sys.stdout.buffer.flush()


def _start() -> None:
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    lib.llama_log_set(_log, ctypes.c_void_p())
    lib.llama_backend_init()


def _load_without_weights(path: Path) -> Any:
    _start()
    params = lib.llama_model_default_params()
    params.n_gpu_layers = 0
    params.no_alloc = True
    params.load_mode = lib.LLAMA_LOAD_MODE_NONE
    return lib.llama_model_load_from_file(os.fsencode(path), params) or sys.exit(1)


def open_projector(_: Parent, path: Path, projector: Path) -> None:
    from llama_cpp import mtmd_cpp

    params = mtmd_cpp.mtmd_context_params_default()
    params.use_gpu = params.warmup = False
    if not mtmd_cpp.mtmd_init_from_file(os.fsencode(projector), _load_without_weights(path), params):
        sys.exit(1)


def open_adapter(_: Parent, path: Path, adapter: Path) -> None:
    if not lib.llama_adapter_lora_init(_load_without_weights(path), os.fsencode(adapter)):
        sys.exit(1)


def inspect(parent: Parent, path: Path) -> None:
    """Read everything but the weights, send the facts that loading needs, and try repacked weights."""
    model = _load_without_weights(path)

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
    logged = re.findall(rb"- type +(\w+): +(\d+) tensors", b"".join(_logged))
    types = {name.decode(): int(count) for name, count in logged}
    quant = kind and kind.split("_", 3)[-1].lower()
    if quant == "f32":  # as AMD Quark declares every file that it writes
        quant = max(types.keys() - {"f32", "i32"}, key=lambda name: (types[name], name), default="f32").lower()
    facts = {
        "tensor_types": list(types),
        "layers": lib.llama_model_n_layer(model),
        "weight_bytes": lib.llama_model_size(model),
        "cache_values": 2 * lib.llama_model_n_layer(model) * lib.llama_model_n_head_kv(model) * width_per_head,
        "trained_context": lib.llama_model_n_ctx_train(model),
        "quant": quant,
        "recurrent": lib.llama_model_is_recurrent(model) or lib.llama_model_is_hybrid(model),
        "generates": lib.llama_model_has_decoder(model) and not (not_causal or pools),
    }
    parent.send(facts)
    try_decoding(parent, list(types), True)


def try_decoding(_: Parent, types: Sequence[str], repacked: bool) -> None:
    """Prefill a prompt and then decode one token on the CPU, with weights of these types."""
    _start()
    params, no_devices = lib.llama_model_default_params(), ctypes.c_void_p()
    params.devices, params.n_gpu_layers = ctypes.addressof(no_devices), 0
    params.load_mode, params.use_extra_bufts = lib.LLAMA_LOAD_MODE_NONE, repacked
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "trial.gguf")).write_bytes(_trial_model(types))
        model = lib.llama_model_load_from_file(os.fsencode(path), params)
    settings = lib.llama_context_default_params()
    settings.n_ctx = settings.n_batch = settings.n_ubatch = _WIDTH
    settings.n_threads = settings.n_threads_batch = 2  # a worker may lack what the main thread was granted
    context = (model and lib.llama_init_from_model(model, settings)) or sys.exit(1)
    tokens = (lib.llama_token * _PROMPT)()
    if any(lib.llama_decode(context, lib.llama_batch_get_one(tokens, count)) for count in (_PROMPT, 1)):
        sys.exit(1)


def _trial_model(types: Sequence[str]) -> bytes:
    """A GGUF file of zeros, with a block for each type. A last one follows, since that computes only the last row."""
    ggml = ctypes.CDLL("ggml-base") if sys.platform == "win32" else lib._lib  # noqa: SLF001
    ggml.ggml_type_name.restype, ggml.ggml_row_size.restype = ctypes.c_char_p, ctypes.c_size_t
    # Integers are tables, not matrices.
    named = [name.encode() for name in types if not re.fullmatch(r"i\d+|f64", name)]
    blocks = [next(kind for kind in itertools.count() if ggml.ggml_type_name(kind) == name) for name in named]
    blocks.append(lib.GGML_TYPE_F32)
    square = (_WIDTH, _WIDTH)
    tensors: list[tuple[str, tuple[int, ...], int]] = [("token_embd", square, 0), ("output_norm", (_WIDTH,), 0)]
    for block, kind in enumerate(blocks):
        tensors += [(f"blk.{block}.{name}", square, kind) for name in _MATRICES]
        tensors += [(f"blk.{block}.{name}", (_WIDTH,), 0) for name in ("attn_norm", "ffn_norm")]

    def text(value: str) -> bytes:
        return struct.pack("<Q", len(value)) + value.encode()

    sizes = dict.fromkeys(("vocab_size", "context_length", "embedding_length", "feed_forward_length"), _WIDTH)
    sizes |= {"block_count": len(blocks), "attention.head_count": 4}
    # Before each value is its type: 4 is uint32, 6 is float32 and 8 is a string.
    entries = [text(f"llama.{key}") + struct.pack("<II", 4, size) for key, size in sizes.items()]
    entries.append(text("llama.attention.layer_norm_rms_epsilon") + struct.pack("<If", 6, 1e-5))
    for key, value in (("general.architecture", "llama"), ("tokenizer.ggml.model", "none")):
        entries.append(text(key) + struct.pack("<I", 8) + text(value))
    header, offset = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(entries)) + b"".join(entries), 0
    for name, shape, kind in tensors:
        header += text(f"{name}.weight") + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)
        offset += ggml.ggml_row_size(kind, ctypes.c_int64(math.prod(shape)))
    return header + bytes(-len(header) % 32 + offset)


def quantize(_: Parent, source: Path, target: Path, quant: str, threads: int) -> None:
    _start()
    params = lib.llama_model_quantize_default_params()
    params.ftype, params.nthread = getattr(lib, f"LLAMA_FTYPE_MOSTLY_{quant.upper()}"), threads
    if lib.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(params)):
        sys.exit(1)
