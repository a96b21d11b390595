"""Detecting an audio or video file that ends before its own structure does.

For these formats libsndfile and FFmpeg decode the first part with no error, at least for some cuts. FFmpeg's flag on a
corrupt packet is no substitute: most demuxers never set it, and it is set on a whole WAV file that came from a pipe.
FLAC is not here, because its decoder does fail on a partial frame.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from mmap import mmap
from typing import TypeAlias

from nbkit.core.errors import InputError

Data: TypeAlias = bytes | mmap
NextBlock: TypeAlias = Callable[[Data, int], int | None]
"""From the offset of one block to that of the next. None where there is no block, as at a tag that follows the last."""

_TOLERANCE_BYTES = 48  # some writers count a WAV file's header among its samples
_MAX_BLOCKS = 2**22
_ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_SEGMENT = bytes.fromhex("18538067")
_MP3_SYNC = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")
_MP3_KBPS = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_MP3_LOW_KBPS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_AC3_KBPS = (*_MP3_KBPS, 384, 448, 512, 576, 640)
_AMR_BYTES = (13, 14, 16, 18, 20, 21, 27, 32, 6, 1, 1, 1, 1, 1, 1, 1)
_WIDE_AMR_BYTES = (18, 24, 33, 37, 41, 47, 51, 59, 61, 6, 1, 1, 1, 1, 1, 1)


def require_whole(data: Data, name: str) -> None:
    with suppress(IndexError, struct.error):  # the decoder refuses an incomplete header
        if _is_cut(data):
            raise cut_short(name)


def cut_short(name: str) -> InputError:
    return InputError(
        f"The end of {name} is missing: it is cut short. Copy it again, or save what there is with `ffmpeg -i OLD NEW`."
    )


def mp3_seconds(data: Data) -> float:
    """Counted frame by frame. A header may be missing, or state the length of only the first of several parts."""
    return sum(seconds for _, _, seconds in _mp3_frames(data))


def ogg_streams(data: Data) -> int:
    """How many streams begin in the file."""
    return sum(data[at + 5] >> 1 & 1 for at in _offsets(data, 0, _ogg_page)[:-1])


def _is_cut(data: Data) -> bool:
    head, size, start = data[:16], len(data), _after_id3(data)
    if (stated := _stated_size(data, head)) is not None:
        return stated > size + _TOLERANCE_BYTES
    if head.startswith(b"OggS"):
        *pages, end = _offsets(data, 0, _ogg_page)
        return end > size or not data[pages[-1] + 5] & 4  # the last page is marked as such
    containers: list[tuple[bool, int, NextBlock]] = [
        (head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide", b"free"), 0, _mp4_box),
        (head.startswith(b"\x1aE\xdf\xa3"), 0, _matroska_element),
        (head[8:12] == b"AVI ", 0, _avi_chunk),
        (head.startswith(b"caff"), 8, _caf_chunk),
        (head.startswith(b"FLV"), 13, _flv_tag),
        (head.startswith(b"\0\0\1\xba"), 0, _mpeg_packet),
        (head.startswith(b"GIF8"), 13 + _palette_size(head[10]), _gif_block),
        (head.startswith(b"#!AMR\n"), 6, lambda data, at: at + _AMR_BYTES[data[at] >> 3 & 15]),
        (head.startswith(b"#!AMR-WB\n"), 9, lambda data, at: at + _WIDE_AMR_BYTES[data[at] >> 3 & 15]),
        (_aac_frame(data, start) is not None, start, _aac_frame),
        (data[start : start + 2] == b"\x0b\x77", start, _ac3_frame),
    ]
    for matches, first, step in containers:
        if matches:
            return _offsets(data, first, step)[-1] > size
    for packet, at in ((188, 0), (192, 4)):
        if data[at : at + 3 * packet : packet] == b"GGG":  # an MPEG transport stream
            return size % packet != 0
    return _MP3_SYNC.match(data, start) is not None and _is_cut_mp3(data, start)


def _stated_size(data: Data, head: bytes) -> int | None:
    """For the formats whose header says where the samples end."""
    if head[8:12] in (b"WAVE", b"AIFF", b"AIFC"):
        if head.startswith(b"RF64"):
            return _number(data, 20, "<Q") + 8
        at, kind = 12, "<I" if head.startswith(b"RIFF") else ">I"
        while (name := data[at : at + 4]) not in (b"data", b"SSND") and name.strip(b"\0"):
            at += 8 + (_number(data, at + 4, kind) + 1) // 2 * 2
        return at + 8 + _real_size(_number(data, at + 4, kind)) if at + 8 < len(data) else 0
    if head.startswith(b"riff"):  # Wave64
        return size if (size := _number(data, 16, "<Q")) < 2**62 else 0
    if head.startswith(b".snd"):
        return _number(data, 4, ">I") + _real_size(_number(data, 8, ">I"))
    if head.startswith(b"NIST_1A"):
        fields = re.findall(rb"(?:sample_count|channel_count|sample_n_bytes) -\w+ (\d{1,12})\n", data[:1024])
        return 1024 + int(fields[0]) * int(fields[1]) * int(fields[2])
    if head.startswith(b"0&\xb2u") and (at := data.find(_ASF_PROPERTIES, 0, 2**24)) > 0:
        return 0 if data[at + 88] & 1 else _number(data, at + 40, "<Q")  # a broadcast states none
    return None


def _real_size(size: int) -> int:
    """0 for a placeholder: a program that writes to a pipe cannot go back to fill a size in, and leaves a huge one."""
    return 0 if 0x7E000000 <= size <= 0x80001000 or size >= 0xFFFF0000 else size


def _number(data: Data, at: int, kind: str) -> int:
    return int(struct.unpack_from(kind, data, at)[0])


def _offsets(data: Data, start: int, step: NextBlock) -> list[int]:
    """Where each block begins, and then where the last one ends."""
    offsets = [start]
    with suppress(IndexError, struct.error):
        for _ in range(_MAX_BLOCKS):
            if (at := offsets[-1]) >= len(data) or (end := step(data, at) or 0) <= at:
                break
            offsets.append(end)
    return offsets


def _after_id3(data: Data) -> int:
    at = 0
    while data[at : at + 3] == b"ID3":
        at += 10 + sum(byte << 7 * place for place, byte in enumerate(data[at + 9 : at + 5 : -1]))
    padded = data[at : at + 2**16] if at else b""
    return at + len(padded) - len(padded.lstrip(b"\0"))


def _ogg_page(data: Data, at: int) -> int | None:
    if data[at : at + 4] != b"OggS":
        return None
    return at + 27 + data[at + 26] + sum(data[at + 27 : at + 27 + data[at + 26]])


def _mp4_box(data: Data, at: int) -> int | None:
    size = _number(data, at, ">I")
    end = at + (_number(data, at + 8, ">Q") if size == 1 else size)
    return end if end <= len(data) or data[at + 4 : at + 8] in (b"mdat", b"moov", b"moof") else None


def _matroska_element(data: Data, at: int) -> int | None:
    """An element of unknown size, as browsers record, is entered instead of skipped."""
    if data[at] < 16:
        return None
    is_segment = data[at : at + 4] == _SEGMENT
    at += 9 - data[at].bit_length()
    width = 9 - data[at].bit_length()
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(data[at : at + width], "big") & unknown
    if size == unknown:
        return at + width
    return max(at + width + size, len(data) * is_segment)  # whatever follows the segment is no part of it


def _avi_chunk(data: Data, at: int) -> int | None:
    return at + 8 + _real_size(_number(data, at + 4, "<I")) if data[at : at + 4] == b"RIFF" else None


def _caf_chunk(data: Data, at: int) -> int | None:
    return at + 12 + _number(data, at + 4, ">q") if data[at : at + 4].isalpha() else None


def _flv_tag(data: Data, at: int) -> int | None:
    return at + 15 + (_number(data, at, ">I") & 0xFFFFFF) if data[at] in (8, 9, 18) else None


def _mpeg_packet(data: Data, at: int) -> int | None:
    if data[at : at + 3] != b"\0\0\1" or data[at + 3] < 0xBA:
        return None
    if data[at + 3] == 0xBA:
        return at + (14 + (data[at + 13] & 7) if data[at + 4] & 0x40 else 12)
    return at + 6 + _number(data, at + 4, ">H")


def _palette_size(flags: int) -> int:
    return 6 << (flags & 7) if flags & 0x80 else 0


def _gif_block(data: Data, at: int) -> int | None:
    if data[at] not in b"!,":
        return None
    at += 2 if data[at] == ord("!") else 11 + _palette_size(data[at + 9])
    while at < len(data) and data[at]:
        at += 1 + data[at]
    return at + 1


def _aac_frame(data: Data, at: int) -> int | None:
    return at + (_number(data, at + 2, ">I") >> 5 & 0x1FFF) if _number(data, at, ">H") & 0xFFF6 == 0xFFF0 else None


def _ac3_frame(data: Data, at: int) -> int | None:
    if data[at : at + 2] != b"\x0b\x77" or data[at + 5] >> 3 > 8:
        return None
    rate, code = (48_000, 44_100, 32_000)[data[at + 4] >> 6], data[at + 4] & 63
    return at + 2 * (_AC3_KBPS[code // 2] * 96_000 // rate + (code % 2 if rate == 44_100 else 0))


def _mp3_frames(data: Data) -> Iterator[tuple[int, int, float]]:
    """Each frame's start, end and seconds. Amid tags, what looks like a frame counts only if another follows it."""
    at = expected = _after_id3(data)
    for _ in range(_MAX_BLOCKS):
        if not (sync := _MP3_SYNC.search(data, at)) or (at := sync.start()) + 4 > len(data):
            return
        version, speed, clock = data[at + 1] >> 3 & 3, data[at + 2] >> 4, data[at + 2] >> 2 & 3
        if 0 < speed < 15 and clock < 3:
            rate = (44_100, 48_000, 32_000)[clock] >> (2, 0, 1, 0)[version]
            samples, kbps = (1152, _MP3_KBPS) if version == 3 else (576, _MP3_LOW_KBPS)
            end = at + samples * kbps[speed - 1] * 125 // rate + (data[at + 2] >> 1 & 1)
            if at == expected or data[end : end + 2] == sync[0]:
                yield at, end, samples / rate
                at = expected = end
                continue
        at += 1


def _is_cut_mp3(data: Data, start: int) -> bool:
    ends, first, stated = [end for _, end, _ in _mp3_frames(data)], data[start : start + 64], 0
    if (header := re.search(b"Xing|Info", first)) and first[header.end() + 3] & 1:
        stated = _number(first, header.end() + 4, ">I")
    elif first[36:40] == b"VBRI":
        stated = _number(first, 50, ">I")
    return ends[-1] > len(data) or len(ends) < stated - 1
