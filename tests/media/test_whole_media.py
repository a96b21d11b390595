"""Sound whose channels oppose each other, and audio and video files that end early."""

import io

import av
import numpy as np
import pytest
import soundfile

from nbkit import NbkitError, open_audio, open_video

RATE = 16_000
NOISE = np.random.default_rng(0).uniform(-0.3, 0.3, (4, 3 * RATE)).astype(np.float32)
VOICE, OTHER = NOISE[:2]
SHARES = (0.317, 0.613, 0.943)
TAG = b"TAG" + b"A title".ljust(125, b"\0")


def saved(kind, samples=VOICE, rate=RATE, **options):
    soundfile.write(file := io.BytesIO(), samples, rate, format=kind, **options)
    return file.getvalue()


class Pipe(io.BytesIO):
    def seekable(self):
        return False


def muxed(container, codec, samples=VOICE, rate=48_000, file=io.BytesIO, **options):
    with av.open(output := file(), "w", format=container, options=options) as writer:
        stream = writer.add_stream(codec, rate=rate, layout="stereo")
        planes = np.ascontiguousarray(np.broadcast_to(samples, (2, samples.shape[-1])))
        frame = av.AudioFrame.from_ndarray(planes, format="fltp", layout="stereo")
        frame.sample_rate, frame.pts = RATE, 0
        writer.mux([*stream.encode(frame), *stream.encode(None)])
    return output.getvalue()


def filmed(container, codec, file=io.BytesIO, **options):
    with av.open(output := file(), "w", format=container, options=options) as writer:
        stream = writer.add_stream(codec, rate=25, width=64, height=48)
        stream.pix_fmt = "gray" if codec == "gif" else "yuv420p"
        for frame in np.random.default_rng(0).integers(0, 255, (30, 48, 64, 3), np.uint8):
            writer.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        writer.mux(stream.encode())
    return output.getvalue()


@pytest.mark.parametrize(
    ("channels", "expected"),
    [
        ([VOICE, -VOICE], VOICE),
        ([VOICE, -0.5 * VOICE], 0.75 * VOICE),
        ([VOICE + 0.4, 0.4 - VOICE], VOICE),
        ([VOICE + 0.5 * OTHER, 0.5 * NOISE[2] - VOICE], VOICE + 0.25 * (OTHER - NOISE[2])),
        ([0 * VOICE, VOICE, -VOICE, -VOICE], 0.75 * VOICE),
        ([VOICE, VOICE], VOICE),
        ([VOICE, 0 * VOICE], VOICE / 2),
        (NOISE, NOISE.mean(axis=0)),
    ],
    ids=["opposite", "quieter", "offset", "noisy", "four", "same", "one side", "unrelated"],
)
def test_channels_are_averaged_and_never_cancel(channels, expected):
    array = np.transpose(channels)
    for source in ((array, RATE), saved("WAV", array), saved("FLAC", array)):
        np.testing.assert_allclose(open_audio(source).samples, expected, atol=1e-4)


def test_a_recording_may_change_phase_midway():
    left, right = np.tile(VOICE, 3), np.concatenate([VOICE, -VOICE, VOICE])
    wrong = np.abs(open_audio([left, right], rate=RATE).samples - left) > 1e-4
    assert wrong.sum() < RATE / 50


@pytest.mark.parametrize(("container", "codec"), [("mp4", "aac"), ("webm", "libopus"), ("mp3", "libmp3lame")])
def test_a_compressed_file_in_opposite_phase_is_heard(container, codec):
    tone = 0.5 * np.sin(np.arange(RATE, dtype=np.float32) / 5)
    heard = open_audio(muxed(container, codec, np.stack([tone, -tone])))
    assert heard.samples.std() == pytest.approx(tone.std(), rel=0.1)


SOUNDS = {
    **{kind: lambda kind=kind: saved(kind) for kind in "WAV WAVEX RF64 W64 AIFF AU CAF NIST FLAC MP3 OGG".split()},  # noqa: SIM905
    "big-endian WAV": lambda: saved("WAV", endian="BIG"),
    "ADPCM": lambda: saved("WAV", subtype="IMA_ADPCM"),
    "Opus": lambda: saved("OGG", subtype="OPUS"),
    "FLAC in Ogg": lambda: muxed("ogg", "flac"),
    "MP3 with a tag": lambda: muxed("mp3", "libmp3lame", rate=44_100),
    "MP3 with no header": lambda: muxed("mp3", "libmp3lame", write_xing="0"),
    "AAC": lambda: muxed("adts", "aac"),
    "AC-3": lambda: muxed("ac3", "ac3", rate=44_100),
    "M4A": lambda: muxed("mp4", "aac"),
    "M4A in fragments": lambda: muxed("mp4", "aac", movflags="empty_moov", frag_duration="500000"),
    "ALAC": lambda: muxed("caf", "alac"),
    "WebM": lambda: muxed("webm", "libopus"),
    "WebM from a browser": lambda: muxed("webm", "libopus", file=Pipe, live="1"),
    "WMA": lambda: muxed("asf", "mp2"),
    "AVI": lambda: muxed("avi", "mp2"),
    "AMR": lambda: b"#!AMR\n" + (b"\x3c" + bytes(31)) * 150,
    "wideband AMR": lambda: b"#!AMR-WB\n" + (b"\x44" + bytes(60)) * 150,
}


@pytest.mark.parametrize("make", SOUNDS.values(), ids=SOUNDS)
def test_a_sound_that_ends_early_is_refused(make):
    data = make()
    assert open_audio(data).duration_s == pytest.approx(3, abs=0.1)
    for share in SHARES:
        with pytest.raises(NbkitError, match="cut short"):
            open_audio(data[: int(share * len(data))])


@pytest.mark.parametrize(("kind", "mark"), [("OGG", b"OggS"), ("MP3", b"\xff\xf3"), ("FLAC", b"\xff\xf8")])
def test_a_cut_between_two_frames_is_seen_too(kind, mark):
    data = saved(kind)
    with pytest.raises(NbkitError, match="cut short"):
        open_audio(data[: data.index(mark, len(data) // 2)])


def test_raw_aac_that_ends_just_after_a_frames_header_is_refused():
    """FFmpeg takes this for the end of the file."""
    data = SOUNDS["AAC"]()
    with av.open(io.BytesIO(data)) as container:
        start = list(container.demux())[20].pos
    assert open_audio(data[:start]).duration_s > 0
    with pytest.raises(NbkitError, match="is missing: it is cut short"):
        open_audio(data[: start + 7])


@pytest.mark.parametrize("kind", ["WAV", "AIFF", "MP3", "MP3 with no header", "OGG", "M4A", "WebM"])
def test_a_tag_after_the_end_is_no_damage(kind):
    assert open_audio(SOUNDS[kind]() + TAG).duration_s == pytest.approx(3, abs=0.1)


@pytest.mark.parametrize(
    ("container", "codec"), [("wav", "pcm_s16le"), ("au", "pcm_s16be"), ("flac", "flac"), ("avi", "mp2")]
)
def test_a_file_from_a_pipe_states_no_length_and_is_whole(container, codec):
    assert open_audio(muxed(container, codec, file=Pipe)).duration_s == pytest.approx(3, abs=0.1)


@pytest.mark.parametrize("kind", ["MP3", "OGG", "Opus"])
def test_files_that_were_joined_are_read_to_the_end(kind):
    assert open_audio(SOUNDS[kind]() + SOUNDS[kind]()).duration_s == pytest.approx(6, abs=0.3)


def test_an_mp3_of_varying_rate_and_no_header_is_read_to_the_end():
    data = saved("MP3", np.concatenate([VOICE, 0 * VOICE]))
    second = data.index(data[:2], data.index(b"LAME"))
    assert open_audio(data[second:]).duration_s == pytest.approx(6, abs=0.3)


FILMS = {
    "MP4": lambda: filmed("mp4", "libx264"),
    "MP4 in fragments": lambda: filmed("mp4", "libx264", movflags="empty_moov", frag_duration="200000"),
    "WebM": lambda: filmed("webm", "libvpx"),
    "WebM from a browser": lambda: filmed("webm", "libvpx", file=Pipe, live="1"),
    "AVI": lambda: filmed("avi", "mpeg4"),
    "TS": lambda: filmed("mpegts", "libx264"),
    "M2TS": lambda: filmed("mpegts", "libx264", mpegts_m2ts_mode="1"),
    "MPEG-1": lambda: filmed("mpeg", "mpeg2video"),
    "VOB": lambda: filmed("vob", "mpeg2video"),
    "FLV": lambda: filmed("flv", "libx264"),
    "Ogg": lambda: filmed("ogg", "libvpx"),
    "GIF": lambda: filmed("gif", "gif"),
}


@pytest.mark.parametrize("make", FILMS.values(), ids=FILMS)
def test_a_video_that_ends_early_is_refused(make, tmp_path):
    (path := tmp_path / "film").write_bytes(data := make())
    assert len(open_video(path)) == 8
    for share in SHARES:
        path.write_bytes(part := data[: int(share * len(data))])
        for source in (path, part):
            with pytest.raises(NbkitError, match="cut short"):
                open_video(source)
