"""The one loader of sound: whatever is given becomes mono floats at 16 kHz."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from nbkit.core import checks
from nbkit.core.audio import RATE, Audio
from nbkit.core.errors import InputError
from nbkit.media import reading, truncation
from nbkit.media.channels import mono

MAX_SECONDS = 7_200
_LOWEST_RATE, _HIGHEST_RATE = 1_000, 768_000
_MAX_CHANNELS = 8
_BLOCK = 1 << 16
_MP3_PADDING_S = 0.3  # the header's own frame and the encoder's delay, at the lowest rate
# Lossy decoders and filters overshoot 1. Far above it, the floats are on an integer's scale.
_MAX_PEAK = 8.0
# Not playlists, which make FFmpeg open other files and addresses.
_CONTAINERS = "mov,mp4,m4a,aac,matroska,webm,ogg,mp3,wav,flac,asf,amr,avi,caf,ac3"


def open_audio(source: Any, *, rate: int | None = None) -> Audio:
    """Load a sound as mono float32 at 16 kHz, exactly as models are given it.

    WAV, FLAC, MP3 and Ogg open as they are; M4A, WebM and a video's sound need PyAV. A file that is cut short is
    refused, and so is one over 200 MB or two hours.

    Args:
        source: A path, a URL, bytes, an open file, an array, an `(array, rate)` pair, or a cell of a Hugging Face
            dataset's audio column. An array is (samples,) or (samples, channels), as floats from -1 to 1 or integers.
        rate: The samples a second of a bare array. Every other source states its own.

    Examples:
        >>> nbkit.open_audio(np.zeros((22_050, 2), np.float32), rate=44_100).samples.shape
        (8000,)
    """
    source, own_rate = _unwrapped(source)
    if rate is not None and (own_rate is not None or isinstance(source, Audio) or reading.is_encoded(source)):
        raise InputError("rate is for a bare array, and this audio states its own. Leave rate out.")
    if isinstance(source, Audio):
        return source
    if reading.is_encoded(source):
        return _from_file(reading.read_media(source, "audio"), reading.name_of(source, "audio"))
    if not hasattr(source, "__array__") and not isinstance(source, list):
        checks.refuse("Audio", "a path, a URL, bytes, an array with its rate, or an (array, rate) pair", source)
    if rate is None and own_rate is None:
        raise InputError("An array does not say how many samples make a second. Pass its rate, such as rate=16000.")
    return _from_array(source, _checked_rate(own_rate if rate is None else rate))


def _unwrapped(source: Any) -> tuple[Any, Any]:
    """The sound inside a pair or a dataset's cell, and its rate if that is stated beside it."""
    if isinstance(source, tuple) and len(source) == 2:
        return (source[1], source[0]) if isinstance(source[0], int) else source  # SciPy puts the rate first
    if hasattr(source, "get_all_samples"):  # torchcodec's decoder
        decoded = source.get_all_samples()
        return decoded.data, decoded.sample_rate
    if isinstance(source, Mapping):
        for key in ("array", "raw", "bytes", "path"):
            if source.get(key) is not None:
                return source[key], source.get("sampling_rate") if key in ("array", "raw") else None
    return source, None


def _checked_rate(rate: object) -> int:
    rate = int(rate) if isinstance(rate, float) and rate.is_integer() else rate
    return checks.whole("The audio's rate", rate, _LOWEST_RATE, _HIGHEST_RATE)


def _from_array(source: Any, rate: int) -> Audio:
    try:
        array = reading.as_array(source)
    except ValueError:
        raise InputError("The audio's channels differ in length. Pass one array.") from None
    if array.ndim not in (1, 2) or (array.ndim == 2 and min(array.shape) > _MAX_CHANNELS):
        raise InputError(f"An array of shape {array.shape} is not one sound. Pass (samples,) or (samples, channels).")
    if array.dtype.kind != "f" and array.dtype.name not in ("uint8", "int16", "int32"):
        raise InputError(f"How loud {array.dtype} samples are is unclear. Pass floats from -1 to 1, or int16.")
    frames = array[:, None] if array.ndim == 1 else array if len(array) >= array.shape[1] else array.T
    _check_length(len(frames) / rate, "the array")
    blocks = (_floats(frames[start : start + _BLOCK]) for start in range(0, len(frames) if frames.size else 0, _BLOCK))
    return _resampled(blocks, rate, "the array")


def _floats(block: Any) -> Any:
    if block.dtype.kind == "f":
        return block
    return (block.astype(np.float32) - (128 if block.dtype.kind == "u" else 0)) / 2 ** (8 * block.itemsize - 1)


def _from_file(data: bytes, name: str) -> Audio:
    import soundfile

    truncation.require_whole(data, name)
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            if _soundfile_reads_all(file, data):
                _check_length(file.frames / file.samplerate, name)
                return _resampled(_blocks(file, name), _checked_rate(file.samplerate), name)
            need = f"{name} does not state its whole length. To read it"
    except soundfile.LibsndfileError as error:
        if error.code != 1 and not data.startswith((b"caff", b"OggS")):  # 1 is an unknown format or codec
            raise _damaged(name) from None
        need = f"Cannot read {name} as WAV, FLAC, MP3 or Ogg. For M4A, WebM or a video's sound"
    return _through_ffmpeg(data, name, need)


def _soundfile_reads_all(file: Any, data: bytes) -> bool:
    """libsndfile stops at the length that it finds first, which may be a guess, or that of one of several parts."""
    if file.format == "MP3":
        return bool(truncation.mp3_seconds(data) - _MP3_PADDING_S <= file.frames / file.samplerate < 2**32)
    return file.frames < 2**62 and (file.format != "OGG" or truncation.ogg_streams(data) == 1)


def _blocks(file: Any, name: str) -> Iterator[Any]:
    count = 0
    while len(block := file.read(_BLOCK, dtype="float32", always_2d=True)):
        count += len(block)
        yield block
    if count < file.frames and file.format != "MP3":
        raise truncation.cut_short(name)


def _through_ffmpeg(data: bytes, name: str, need: str) -> Audio:
    try:
        import av
    except ImportError:
        raise InputError(f"{need}, run: %pip install av") from None
    stream = None
    try:
        with av.open(io.BytesIO(data), mode="r", options={"format_whitelist": _CONTAINERS}) as container:
            if not container.streams.audio:
                raise InputError(f"There is no sound in {name}. Pass an audio file.")
            stream = container.streams.audio[0]
            _check_length((container.duration or 0) / av.time_base, name)
            rate = _checked_rate(stream.rate)
            planar = av.AudioResampler(format="fltp", rate=rate)
            frames = (part for frame in container.decode(stream) for part in planar.resample(frame))
            return _resampled((frame.to_ndarray().T for frame in frames), rate, name)
    except InputError:
        raise
    except (av.FFmpegError, OSError, ValueError):
        unknown = InputError(f"Cannot decode {name} as audio. Pass a whole WAV, FLAC, MP3, Ogg or M4A file.")
        raise (unknown if stream is None else _damaged(name)) from None


def _damaged(name: str) -> InputError:
    return InputError(f"Cannot decode {name}. It is damaged or cut short: save it again.")


def _resampled(blocks: Iterable[Any], rate: int, name: str) -> Audio:
    """Mix and resample (samples, channels) blocks one by one, so that only the result is ever held whole."""
    import soxr

    resampler = None if rate == RATE else soxr.ResampleStream(rate, RATE, 1, dtype="float32")
    parts = [np.zeros(0, np.float32)]
    for mixed in mono(_checked_blocks(blocks, rate, name), rate):
        parts.append(resampler.resample_chunk(mixed) if resampler else mixed)
    if resampler:
        parts.append(resampler.resample_chunk(parts[0], last=True))
    samples = np.concatenate(parts)
    if not len(samples):
        raise InputError(f"There are no samples in {name}. Check how it was made.")
    samples.flags.writeable = False
    return Audio(samples)


def _checked_blocks(blocks: Iterable[Any], rate: int, name: str) -> Iterator[Any]:
    count = 0
    for block in blocks:
        count += len(block)
        _check_length(count / rate, name)
        if not (peak := np.abs(block).max(initial=0)) <= _MAX_PEAK:
            raise InputError(f"A sample of {name} is {peak:g} in size. Scale the sound to run from -1 to 1.")
        yield block


def _check_length(seconds: float, name: str) -> None:
    if seconds > MAX_SECONDS:
        raise InputError(f"The limit for audio is {MAX_SECONDS // 3600} hours, and {name} is longer. Split it.")
