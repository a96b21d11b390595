"""Puts the tutorials' models into the image, so that a class does not wait for them."""

from __future__ import annotations

from huggingface_hub import snapshot_download

import nbkit

MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "microsoft/resnet-50",
    "openai-community/gpt2",
    "openai/whisper-tiny",
    "sentence-transformers/all-MiniLM-L6-v2",
]

if __name__ == "__main__":
    for model in MODELS:
        nbkit.load(model).close()  # it takes only the files that it needs, and a model that cannot load fails the build
    snapshot_download("rhasspy/piper-voices", allow_patterns="en/en_US/ljspeech/medium/*.onnx*")
