"""Speech from Piper's LJ Speech voice, whose recordings are in the public domain."""

from dataclasses import replace
from functools import cache

import numpy as np
from huggingface_hub import hf_hub_download

RATE = 22_050
_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


@cache
def _voice():
    from piper import PiperVoice  # it needs ONNX Runtime, which the newest Python lacks

    return PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", _VOICE + ending) for ending in ("", ".json")))


@cache
def spoken(text, language=None):
    """Float samples at `RATE`. With no noise, they are the same every time. Another language has an accent."""
    from piper import SynthesisConfig

    voice = _voice() if language is None else replace(_voice(), config=replace(_voice().config, espeak_voice=language))
    chunks = voice.synthesize(text, SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0))
    return np.concatenate([chunk.audio_float_array for chunk in chunks])
