"""Each kind of server's table of options, and the requests made from it."""

import pytest

from nbkit import GenerationConfig
from nbkit.engines.backend import OPTIONS
from nbkit.engines.servers.compatible import CompatibleServer
from nbkit.engines.servers.fields import body_of
from nbkit.engines.servers.lemonade import Lemonade
from nbkit.engines.servers.llama_server import LlamaServer
from nbkit.engines.servers.mindie import MindIE
from nbkit.engines.servers.ollama import Ollama, special_tokens
from nbkit.engines.servers.vllm import Vllm

COMMON = {"temperature": 1, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0, "seed": 0}
SCHEMA = {"type": "integer"}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}}


@pytest.mark.parametrize(
    ("kind", "own"),
    [
        (CompatibleServer, FORMAT),
        (LlamaServer, {"top_k": 0, "min_p": 0, "repeat_penalty": 1, "json_schema": SCHEMA}),
        (Lemonade, {"top_k": 0, "min_p": 0, "repeat_penalty": 1, "json_schema": SCHEMA}),
        (Ollama, {"top_k": 0, "min_p": 0, "repeat_penalty": 1, "format": SCHEMA}),
        (Vllm, {"top_k": -1, "min_p": 0, "repetition_penalty": 1, "structured_outputs": {"json": SCHEMA}}),
        (MindIE, {"top_k": -1, "repetition_penalty": 1, **FORMAT}),
    ],
)
def test_what_is_off_is_sent_as_off_and_only_the_table_is_declared(kind, own):
    config = GenerationConfig(temperature=None, top_k=0, top_p=None, seed=0, schema=SCHEMA)
    assert body_of(config, kind.fields) == COMMON | own
    assert kind.capabilities.options == kind.fields.keys() < OPTIONS


@pytest.mark.parametrize("options", [{"temperature": 0, "top_p": 0.5}, {"temperature": 2, "top_p": 0}])
def test_greedy_decoding_is_sent_as_a_temperature_of_zero(options):
    body = body_of(GenerationConfig(**options), CompatibleServer.fields)
    assert (body["temperature"], body["top_p"]) == (0, 1)


def test_ollamas_added_tokens_are_special_but_only_those_of_turns_are_control_tokens():
    kinds = {"a": 1, "<unk>": 2, "<s>": 3, "<think>": 4, "<|user|>": 4}
    model_info = {"tokenizer.ggml.tokens": list(kinds), "tokenizer.ggml.token_type": list(kinds.values())}
    assert special_tokens(model_info) == {"<unk>": True, "<s>": True, "<think>": False, "<|user|>": True}
