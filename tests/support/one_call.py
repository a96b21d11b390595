"""A scripted model with Qwen's chat template, which writes the tool calls that it is given."""

import numpy as np

from tests.support.scripted import END, ByteVocabulary, ScriptedEngine
from tests.support.templates import templates

_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"name": "weather", "description": "The weather.", "parameters": _CITY}, {"name": "now"}]
CALL = ('<tool_call>\n{"name": "', "weather", '", "arguments": {"city": ', '"Oslo"', "}}\n</tool_call>")


def calling(*pieces, chances=(), rival="?"):
    """Each piece is a token with that chance, or else a certain one. The `rival` has the rest."""
    vocabulary = ByteVocabulary([piece.encode() for piece in (*pieces, rival)], templates()["Qwen-Qwen2.5-7B-Instruct"])

    def logits(history, _):
        count = sum(token > END for token in history)
        chance = chances[count] if count < len(chances) else 1
        shares = np.zeros(vocabulary.size)
        shares[[-1, END + 1 + count if count < len(pieces) else END]] = 1 - chance, chance
        return np.log(shares + 1e-30)

    return ScriptedEngine(vocabulary, logits).llm()
