"""A scripted model behind a real chat template, whose tags are special tokens; and tools to give it."""

import re
from functools import cache

import numpy as np

from nbkit.engines.transformers.tokenizer import TokenizerVocabulary
from tests.support.scripted import ScriptedEngine
from tests.support.templates import byte_tokenizer, templates

QWEN, QWEN3, CODER, QWEN35 = "Qwen-Qwen2.5-7B-Instruct", "Qwen-Qwen3-0.6B", "Qwen3-Coder", "Qwen3.5-4B"
LLAMA, NEMO = "meta-llama-Llama-3.1-8B-Instruct", "mistralai-Mistral-Nemo-Instruct-2407"
MISTRAL, MINISTRAL = "Mistral-Small-3.2-24B-Instruct-2506", "mistralai-Ministral-3-14B-Reasoning-2512"
GEMMA, GPT_OSS, LFM, GLM = "google-gemma-4-31B-it", "openai-gpt-oss-120b", "LFM2.5-8B-A1B", "GLM-4.6"
_SPECIAL = re.compile(r"<[|｜][^<>\s]+>|<[^<>\s]+[|｜]>|\[/?[A-Z_]{4,}\]|</?arg_\w+>")
_IN_VOCABULARY = {GPT_OSS: ["<|constrain|>"]}


def tool(name, required=None, **properties):
    described = {key: {"description": f"The {key}.", **schema} for key, schema in properties.items()}
    parameters = {
        "type": "object",
        "properties": described,
        "required": [*properties] if required is None else required,
    }
    return {
        "type": "function",
        "function": {"name": name, "description": f"Gives the {name}.", "parameters": parameters},
    }


STRING, DAYS = {"type": "string"}, {"type": "integer", "minimum": 1, "maximum": 14}
_OPEN = {"type": "object", "additionalProperties": {}}
WEATHER = tool("weather", ["city"], city=STRING, days=DAYS, hourly={"type": "boolean"})
NOTE = tool("note", body=STRING, tags={"type": "array", "items": STRING}, place=_OPEN)
TOOLS = [WEATHER, NOTE, tool("time")]


class Caller:
    """`llm` says what it is told to, or else draws at random, with a liking for tokens that end things."""

    def __init__(self, name, plain_tokens=()):
        source = templates()[name]
        self.tokenizer = byte_tokenizer(source, sorted({*_SPECIAL.findall(source), *_IN_VOCABULARY.get(name, ())}))
        self.tokenizer.add_tokens(list(plain_tokens))
        vocabulary = TokenizerVocabulary(self.tokenizer, len(self.tokenizer), frozenset())
        pieces = list(map(vocabulary.piece, range(vocabulary.size)))
        self._liking = np.array([3.0 * (len(piece) > 1 or piece in b'"]},\n<') for piece in pieces])
        self._script = []
        self.llm = ScriptedEngine(vocabulary, self._logits, chunk=8192).llm()

    def _logits(self, _, count):
        row = self._liking.copy()
        if count < len(self._script):
            row[self._script[count]] = 60
        return row

    def says(self, text, prompt="Weather in Oslo?", tools=TOOLS, **options):
        self._script = self.tokenizer.encode(f"{text}</s>", add_special_tokens=False)
        try:
            return self.llm.generate(prompt, tools=tools, **{"temperature": 0, "max_tokens": 1500, **options})
        finally:
            self._script = []

    def rendered(self, messages, tools=TOOLS, generation_prompt=True):
        """By transformers."""
        return self.tokenizer.apply_chat_template(
            messages, tools=tools, tokenize=False, add_generation_prompt=generation_prompt
        )


@cache
def caller(name):
    return Caller(name)
