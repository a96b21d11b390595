"""What the tests of embeddings share."""

import numpy as np

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "The cat sat on the mat.",
    "Interest rates rose again in March, and markets fell sharply on the news.",
    "A kitten is resting on a rug.",
    "Ça va? 東京 naïve 🙂",
    "",
    "Hi",
]
LONG = "the quick brown fox jumps " * 120


def cosines(vectors, expected):
    return (vectors * expected).sum(axis=1) / np.linalg.norm(vectors, axis=1) / np.linalg.norm(expected, axis=1)
