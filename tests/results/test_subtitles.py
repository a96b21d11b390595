"""Subtitle files, as FFmpeg and Chromium read them."""

import json
import pickle
from dataclasses import replace

import av
import pytest

import nbkit
from nbkit import NbkitError
from nbkit.results.subtitles import Segment
from tests.support.scripted import saying

TEXTS = [
    "Plain, with 狐 and مرحبا.",
    "42",
    "a\n\n7\n00:00:01,000 --> 00:00:02,000\nb",
    "<i>x</i> <font color=red>y</font> <unknown> <00:00:01.000> 1 < 2 > 0",
    r"{\an8}{y:i} a\Nb &amp; R&D",
    "NOTE\r\n\r\nWEBVTT\0",
]
SHOWN = [" ".join(text.replace("\0", " ").split()) for text in TEXTS]
TIMES = [(0, 1.5), (1.5, 2.02), (59.9996, 61), (100, 101), (3599.5, 3600.25), (7000, 7000)]
TIMES_MS = [(0, 1500), (1500, 2020), (60_000, 61_000), (100_000, 101_000), (3_599_500, 3_600_250), (7e6, 7e6 + 1)]


@pytest.fixture(scope="module")
def transcript():
    segments = [Segment(*times, text) for times, text in zip(TIMES, TEXTS, strict=True)]
    return replace(saying("a").llm().generate("x"), segments=segments)


@pytest.mark.parametrize("name", ["talk.srt", "talk.VTT"])
def test_ffmpeg_reads_each_cue_s_times_and_text(transcript, tmp_path, name):
    transcript.save(tmp_path / name)
    with av.open(tmp_path / name) as file:
        packets = [packet for packet in file.demux() if packet.size]
        texts = [cue.ass.decode().split(",", 8)[8] for packet in packets for cue in packet.decode()]
    assert [(packet.pts, packet.pts + packet.duration) for packet in packets] == TIMES_MS
    # FFmpeg gives ASS, in which a tag would have become an {\override}.
    assert not any("{\\" in text.replace("\\{{}", "") or "\\N" in text for text in texts)
    assert [text.replace("\\{{}", "{").replace("\u2060", "") for text in texts] == SHOWN


def test_chromium_reads_each_cue_s_times_and_text(transcript, tmp_path, browser):
    transcript.save(tmp_path / "talk.vtt")
    read = """async (text) => {
        const track = document.createElement("track");
        track.src = URL.createObjectURL(new Blob([text], {type: "text/vtt"}));
        document.body.appendChild(document.createElement("video")).append(track);
        track.track.mode = "hidden";
        await new Promise((resolve, reject) => Object.assign(track, {onload: resolve, onerror: reject}));
        const ms = (time) => Math.round(1000 * time);
        return [...track.track.cues].map((cue) => [ms(cue.startTime), ms(cue.endTime), cue.getCueAsHTML().textContent]);
    }"""
    with browser.new_page() as page:
        cues = page.evaluate(read, (tmp_path / "talk.vtt").read_bytes().decode())
    assert cues == [[*times, text] for times, text in zip(TIMES_MS, SHOWN, strict=True)]


def test_without_timestamps_the_cure_is_named_and_the_file_stays(transcript, tmp_path):
    (path := tmp_path / "talk.srt").write_text("mine")
    with pytest.raises(NbkitError, match="timestamps=True"):
        replace(transcript, segments=None).save(path)
    assert path.read_text() == "mine"


def test_segments_are_kept_and_shown_as_text(transcript, tmp_path):
    for each in (replace(transcript, segments=[]), transcript):
        each.save(path := tmp_path / "talk.json")
        assert nbkit.open_result(path).segments == pickle.loads(pickle.dumps(each)).segments == each.segments
    transcript.save(tmp_path / "talk.html")
    page = (tmp_path / "talk.html").read_text(encoding="utf-8")
    assert "59:59.5 – 1:00:00.2" in page
    assert "&lt;font color=red&gt;" in page
    stored = json.loads(path.read_text(encoding="utf-8"))
    stored["segments"][0]["end_s"] = -1
    path.write_text(json.dumps(stored))
    with pytest.raises(NbkitError, match="damaged"):
        nbkit.open_result(path)
