"""Wrote first-release.pickle. Run `python -m tests.data.first_release` in a checkout of 0.1.0, with pandas 2.2."""

import pickle
from pathlib import Path

import pandas as pd
from PIL import Image

import nbkit
from nbkit.models.chat import Chat
from tests.support.scripted import hashing, saying, with_logits


def finder(_):
    return [{"text": "Łódź", "score": 0.9, "bbox": (1, 2, 5, 3)}, {"label": "cat", "score": 0.5, "bbox": (0, 0, 4, 4)}]


llm, unsure = hashing().llm(), with_logits([0] * 257).llm()
towns = pd.DataFrame({"town": ["Oslo", "Łódź", None], "answer": ["Norway", "Poland", "Peru"]})
exam = pd.DataFrame({"question": ["Mammal?", "Bird?"], "choices": [["cat", "cod"], ["cod", "hen"]], "answer": [0, 1]})
results = {
    "generation": llm.generate("x", max_tokens=4, seed=0),
    "choices": unsure.generate("x", choices=["yes", "no"], temperature=0),
    "schema": unsure.generate("x", schema={"type": "boolean"}, temperature=0),
    "scores": llm.score("tide"),
    "perplexity": nbkit.perplexity(llm, "The tide is out."),
    "comparison": nbkit.compare({"a": llm, "b": unsure}, prompt="x", max_tokens=3),
    "evaluation": nbkit.evaluate(saying("Norway").llm(), towns, "{{town}}"),
    "exam": nbkit.evaluate(unsure, exam, "{{question}}"),
    "vision": nbkit.load(finder).infer(Image.new("RGB", (8, 8))),
}
stored = {
    "results": results,
    "frames": {name: result.to_frame() for name, result in results.items()},
    "chat": Chat([{"role": "user", "content": "Hello"}]),
    "configs": [nbkit.ModelConfig(n_ctx=512), nbkit.GenerationConfig(max_tokens=8), nbkit.SamplerConfig(top_k=3)],
}
Path(__file__).with_name("first-release.pickle").write_bytes(pickle.dumps(stored, 4))
