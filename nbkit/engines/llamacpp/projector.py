"""A projector (an mmproj file), through llama.cpp's mtmd: it turns images and sound into a model's embeddings."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llama_cpp as lib
import numpy as np
from llama_cpp import mtmd_cpp as mtmd

from nbkit.core.audio import RATE
from nbkit.core.errors import InputError, LoadError, NbkitError
from nbkit.decoding.blocks import Encode
from nbkit.decoding.engine import Vocabulary
from nbkit.decoding.multimodal import LOW_DETAIL_SIDE, MediaToken, Tile, media_tokens, scaled_down
from nbkit.engines.llamacpp import native

_OVERVIEW = b"<global-img>"


class _Chunk:
    """One of mtmd's chunks, which holds a preprocessed tile."""

    def __init__(self, borrowed: Any) -> None:
        self.handle = mtmd.mtmd_input_chunk_copy(borrowed)
        weakref.finalize(self, mtmd.mtmd_input_chunk_free, self.handle).atexit = False


class Projector:
    def __init__(self, path: Path, model: Any, vocabulary: Vocabulary, context_params: Any, on_gpu: bool) -> None:
        mtmd.mtmd_helper_log_set(native.log, ctypes.c_void_p())
        params = mtmd.mtmd_context_params_default()
        params.use_gpu, params.n_threads = on_gpu, context_params.n_threads_batch
        params.print_timings = params.warmup = False
        self._context: Any = mtmd.mtmd_init_from_file(os.fsencode(path), model, params)
        if not self._context:
            raise LoadError(f"llama.cpp cannot use {path} with this model. Pass the model's own mmproj file.")
        self._lock = threading.Lock()  # so that it is not freed during a call from another thread
        self._vocabulary = vocabulary
        self._width = lib.llama_model_n_embd_inp(model)
        self._n_ubatch = context_params.n_ubatch
        takes_audio = mtmd.mtmd_support_audio(self._context) and mtmd.mtmd_get_audio_sample_rate(self._context) == RATE
        self.kinds = frozenset(["image"] * mtmd.mtmd_support_vision(self._context) + ["audio"] * takes_audio)

    def marker(self, kind: str, written: str | None) -> str:
        return written or f"<__{kind}__>"

    def layout(self, kind: str, item: Any, detail: str) -> list[int]:
        whole = self._tokens(kind, item)
        if kind == "audio" or detail == "high":
            return whole
        # mtmd always tiles for the Idefics family. Its last tile, with the frame around it, is the untiled image.
        for index, token in enumerate(whole):
            if not isinstance(token, MediaToken) and self._vocabulary.piece(token) == _OVERVIEW:
                return whole[index - 1 :]
        return min(whole, self._tokens(kind, scaled_down(item)), key=len) if max(item.size) > LOW_DETAIL_SIDE else whole

    def join(self, pieces: Sequence[str | tuple[str, list[int]]], encode: Encode) -> list[int]:
        stretches = (encode(piece) if isinstance(piece, str) else piece[1] for piece in pieces)
        return [token for stretch in stretches for token in stretch]

    def decode(self, tile: Tile, context: Any, sequence: int, position: int) -> int:
        """Feed a tile to a sequence, encoding it if this is the first time. Returns llama.cpp's status."""
        chunk = tile.inputs.handle
        if tile.features is None:
            if code := mtmd.mtmd_encode_chunk(self._context, chunk):
                return int(code)
            output = mtmd.mtmd_get_output_embd(self._context)
            tile.features = np.ctypeslib.as_array(output, (tile.length * self._width,)).copy()
        features = tile.features.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        after, no_callback = lib.llama_pos(), mtmd.mtmd_helper_post_decode_callback()
        where = (position, sequence, self._n_ubatch, ctypes.byref(after))
        return int(
            mtmd.mtmd_helper_decode_image_chunk(self._context, context, chunk, features, *where, no_callback, None)
        )

    def close(self) -> None:
        with self._lock:
            mtmd.mtmd_free(self._context)
            self._context = None

    def _tokens(self, kind: str, item: Any) -> list[int]:
        bitmap, chunks = _bitmap(kind, item), mtmd.mtmd_input_chunks_init()
        try:
            with self._lock:
                if self._context is None:
                    raise NbkitError("This model has been closed. Load it again.")
                marker = mtmd.mtmd_default_marker()
                text = mtmd.mtmd_input_text(marker, len(marker), False, True)
                bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap)
                if mtmd.mtmd_tokenize(self._context, chunks, ctypes.byref(text), bitmaps, 1):
                    raise InputError(f"llama.cpp cannot prepare this {kind}. Try one of a more usual size and shape.")
                listed = (mtmd.mtmd_input_chunks_get(chunks, at) for at in range(mtmd.mtmd_input_chunks_size(chunks)))
                return [token for chunk in listed for token in self._in_chunk(chunk, kind)]
        finally:
            mtmd.mtmd_input_chunks_free(chunks)
            mtmd.mtmd_bitmap_free(bitmap)

    def _in_chunk(self, chunk: Any, kind: str) -> list[int]:
        count = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
        if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
            tokens = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(ctypes.c_size_t()))
            return [token for token in (tokens[:count] if count else []) if token >= 0]
        if count > self._n_ubatch and mtmd.mtmd_decode_use_non_causal(self._context, chunk):
            raise InputError(
                f"This {kind} is {count} tokens that must be read at once, and n_ubatch is {self._n_ubatch}. "
                "Use detail low, or load the model with a larger n_ubatch."
            )
        # mtmd has no id for these places. The model's own is used where it has the usual one.
        named = self._vocabulary.encode(f"<{kind}>")
        ids = [named[0] if len(named) == 1 else 0] * count
        return media_tokens(ids, _Chunk(chunk), mtmd.mtmd_input_chunk_get_n_pos(chunk))


def _bitmap(kind: str, item: Any) -> Any:
    if kind == "audio":
        samples = np.ascontiguousarray(item.samples)
        return mtmd.mtmd_bitmap_init_from_audio(len(samples), samples.ctypes.data_as(ctypes.POINTER(ctypes.c_float)))
    if max(item.size) > 200 * min(item.size):  # a side could be scaled to nothing, which aborts
        raise InputError(f"The image is {item.width} × {item.height}, and llama.cpp takes at most 200 to 1. Crop it.")
    pixels = item.tobytes()
    return mtmd.mtmd_bitmap_init(*item.size, (ctypes.c_uint8 * len(pixels)).from_buffer_copy(pixels))
