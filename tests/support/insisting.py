"""A model that says one text, a byte at a time, as far as a constraint lets it."""

import numpy as np

from tests.support.scripted import END, ByteVocabulary, ScriptedEngine


def saying_text(text):
    wanted = [*text.encode(), END]
    return ScriptedEngine(ByteVocabulary(), lambda _, n: 30 * (np.arange(257) == wanted[min(n, len(wanted) - 1)])).llm()
