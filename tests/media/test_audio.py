"""`open_audio` and the player."""

import base64
import io
import re
import struct

import av
import numpy as np
import pytest
import scipy.io.wavfile
import soundfile
import torch

import nbkit
from nbkit.media import audio as loader
from nbkit.views.audio import PLAYED_S, clock, player


def tone(rate=48_000, seconds=1.0):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)


STEREO = (np.stack([tone(), tone()], axis=1) * 32768).astype(np.int16)


def saved(samples=STEREO, rate=48_000, kind="WAV", subtype=None):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=kind)
    return file.getvalue()


def through_ffmpeg(container, codec):
    with av.open(file := io.BytesIO(), "w", format=container) as output:
        stream = output.add_stream(codec, rate=48_000, layout="stereo")
        frame = av.AudioFrame.from_ndarray(STEREO.reshape(1, -1), format="s16", layout="stereo")
        frame.sample_rate = 48_000
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def pitch(samples):
    return np.abs(np.fft.rfft(samples)).argmax() * 16_000 / len(samples)


EXACT = {
    "int16 stereo": lambda: (STEREO, 48_000),
    "channels first": lambda: (STEREO.T, 48_000),
    "int32": lambda: (STEREO.astype(np.int32) << 16, 48_000),
    "uint8": lambda: (np.rint(tone() * 128 + 128).astype(np.uint8), 48_000),
    "a list at 8 kHz": lambda: (tone(8000).tolist(), 8000.0),
    "a tensor": lambda: (torch.tensor(tone(), requires_grad=True)[None], 48_000),
    "SciPy's pair": lambda: scipy.io.wavfile.read(io.BytesIO(saved())),
    "a dataset's array": lambda: {"array": tone(44_100), "sampling_rate": 44_100, "path": "gone.wav"},
    "a dataset's bytes": lambda: {"bytes": saved(), "path": None},
    "WAV": saved,
    "24-bit WAV": lambda: io.BytesIO(saved(subtype="PCM_24")),
    "WAV from a pipe": lambda: saved()[:4] + b"\xff" * 4 + saved()[8:40] + b"\xff" * 4 + saved()[44:],
    "FLAC": lambda: saved(kind="FLAC"),
    "a data URL": lambda: "data:audio/wav;base64," + base64.b64encode(saved()).decode(),
}


@pytest.mark.parametrize("make", EXACT.values(), ids=EXACT)
def test_a_second_of_440_hz_is_16000_mono_floats_of_440_hz(make):
    samples = nbkit.open_audio(make()).samples
    assert (samples.shape, samples.dtype) == ((16_000,), np.float32)
    np.testing.assert_allclose(samples[200:-200], tone(16_000)[200:-200], atol=0.01)


LOSSY = {
    "MP3": lambda: saved(kind="MP3"),
    "Ogg": lambda: saved(kind="OGG"),
    "M4A": lambda: through_ffmpeg("mp4", "aac"),
    "WebM": lambda: through_ffmpeg("webm", "libopus"),
}


@pytest.mark.parametrize("make", LOSSY.values(), ids=LOSSY)
def test_compressed_files_are_read_whatever_their_name(make, tmp_path):
    (path := tmp_path / "voice memo é.wav").write_bytes(make())
    audio = nbkit.open_audio(path)
    assert audio.duration_s == pytest.approx(1, abs=0.06)
    assert pitch(audio.samples) == pytest.approx(440, abs=2)


def test_what_is_too_high_for_16_khz_is_removed_not_folded():
    assert np.abs(nbkit.open_audio(np.sin(np.arange(48_000) * np.pi / 2), rate=48_000).samples[200:-200]).max() < 1e-3


BAD = {
    "no rate": (lambda: tone(), "Pass its rate"),
    "a rate in kHz": (lambda: (tone(), 44.1), "rate must be"),
    "floats on an integer's scale": (lambda: (tone() * 32768, 48_000), "Scale the sound"),
    "NaN": (lambda: (np.full(99, np.nan), 48_000), "nan"),
    "int64": (lambda: (np.arange(99), 48_000), "unclear"),
    "a spectrogram": (lambda: (np.zeros((80, 300)), 48_000), "not one sound"),
    "no samples": (lambda: (np.zeros(0), 48_000), "no samples"),
    "a header alone": (lambda: saved()[:44], "no samples"),
    "half a header": (lambda: saved()[:20], "Cannot decode"),
    "half a FLAC": (lambda: saved(kind="FLAC")[:9000], "cut short"),
    "no bytes": (lambda: b"", "no bytes"),
    "a web page": (lambda: b"<html>Not found</html>" * 50, "Cannot decode"),
    "noise": (lambda: np.random.default_rng(0).bytes(100_000), "Cannot decode"),
    "a playlist": (lambda: b"ffconcat version 1.0\nfile other.wav\n", "Cannot decode"),
    "no file": (lambda: "missing.wav", "Check the path"),
    "nothing": (lambda: None, "must be a path"),
}


@pytest.mark.parametrize(("make", "message"), BAD.values(), ids=BAD)
def test_what_is_no_sound_is_refused(make, message):
    with pytest.raises(nbkit.NbkitError, match=message):
        nbkit.open_audio(make())


def test_a_file_takes_no_rate():
    with pytest.raises(nbkit.NbkitError, match="states its own"):
        nbkit.open_audio(saved(), rate=16_000)


def test_what_is_too_large_is_refused_before_it_is_decoded(monkeypatch, tmp_path):
    monkeypatch.setattr(loader, "_resampled", lambda *_: pytest.fail("it was decoded"))
    flac = bytearray(saved(kind="FLAC"))
    flac[22:26] = struct.pack(">I", 48_000 * 3 * 3600)  # the header's count of samples
    for source in (bytes(flac), (np.broadcast_to(np.float32(0), 16_000 * 7201), 16_000)):
        with pytest.raises(nbkit.NbkitError, match="limit for audio is 2 hours"):
            nbkit.open_audio(source)
    with (tmp_path / "big.wav").open("wb") as file:
        file.truncate(200_000_001)
    with pytest.raises(nbkit.NbkitError, match="limit for a file is 200 MB"):
        nbkit.open_audio(tmp_path / "big.wav")


def played(html):
    return nbkit.open_audio(re.search("src='(.*?)'", html)[1])


def test_the_player_holds_the_sound():
    html = player(nbkit.open_audio(STEREO, rate=48_000))
    assert pitch(played(html).samples) == pytest.approx(440, abs=2)
    assert "1.0 s of audio" in html


def test_the_player_holds_only_the_start_of_a_long_sound():
    html = player(nbkit.open_audio(tone(16_000, PLAYED_S + 15), rate=16_000))
    assert played(html).duration_s == pytest.approx(PLAYED_S, abs=0.2)
    assert "the first 2:00 of 2:15" in html
    assert len(html) < 1_000_000


def test_a_clock_counts_hours():
    assert [clock(seconds) for seconds in (0, 59.6, 3725)] == ["0:00", "1:00", "1:02:05"]
