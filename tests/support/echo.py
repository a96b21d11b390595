"""A scripted engine whose answer is its prompt, so that a row's answer shows which prompt it came from."""

import numpy as np

from tests.support.scripted import END, ByteVocabulary, ScriptedEngine


def echoing(*, n_sequences=4, **options):
    """It fails where it would say "!"."""
    vocabulary = ByteVocabulary()

    def logits(history, count):
        token = history[count] if count < len(history) - count else END
        if token == ord("!"):
            raise RuntimeError("it broke")
        row = np.zeros(vocabulary.size)
        row[token] = 30
        return row

    return ScriptedEngine(vocabulary, logits, n_sequences=n_sequences, **options)
