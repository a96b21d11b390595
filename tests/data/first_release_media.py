"""Wrote first-release-media.pickle.gz. Run `python -m tests.data.first_release_media` in a checkout of 0.1.0."""

import gzip
import os
import pickle
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from tests.test_simit_tuning import FRAME, world

import nbkit
from tests.support import seeing
from tests.support.imaginer import PICTURE, QUESTION, scripted
from tests.support.scripted import hashing


def outliner(_):
    return [{"label": "cat", "score": 0.75, "mask": np.eye(8, dtype=bool)}, {"embedding": [3, 4]}]


os.chdir(tempfile.mkdtemp())
(folder := Path("llava")).mkdir()
green = Image.new("RGB", (16, 16), "green")
seeing.saved_model("llava", folder)
vlm = nbkit.load(folder)
embedder = nbkit.load(task="embed")
sound = nbkit.open_audio(np.sin(np.arange(1600) / 5), rate=16_000)
seen = vlm.generate("What?", images=green, max_tokens=2, seed=0)
vectors = embedder.embed(["A cat.", "A tax."])
results = {
    "seen": seen,
    "heard": nbkit.load("openai/whisper-tiny").transcribe(sound, language="en"),
    "occlusion": vlm.occlusion(seen, grid=2),
    "embeddings": vectors,
    "neighbours": embedder.nearest("A kitten.", vectors, k=2),
    "masks": nbkit.load(outliner).infer(Image.new("RGB", (8, 8))),
    "benchmark": nbkit.bench({"tiny": hashing().llm()}, prompt_tokens=8, new_tokens=3, repeats=1),
    "simit": scripted({"first": ("three", 0.6)})[0].answer(PICTURE, QUESTION),
    "tuning": world()[0].tune(FRAME, trials=3),
}
stored = {
    "results": results,
    "frames": {name: result.to_frame().to_csv() for name, result in results.items()},
    "sound": sound,
    "configs": [nbkit.EmbeddingConfig(batch_size=2), nbkit.simit.SIMITConfig(k_max=2)],
}
Path(__file__).with_name("first-release-media.pickle.gz").write_bytes(gzip.compress(pickle.dumps(stored, 4)))
