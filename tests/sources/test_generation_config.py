"""A model's own generation config: the tokens that it rules out, and the sampling that it recommends."""

import json
import shutil
import sys

import pytest
import transformers

import nbkit
from nbkit import NbkitError, SamplerConfig
from nbkit.engines.llamacpp.convert import llama_cpp_source
from nbkit.magics.listing import ready_view
from nbkit.sources.generation_config import recommended
from tests.support import reference as expected

PROMPT = [1, 271, 281, 291, 265]
SAMPLING = {"do_sample": True, "temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1}
RECOMMENDED = SamplerConfig(temperature=0.6, top_k=20, top_p=1, repetition_penalty=1.1)


def with_config(source, folder, **declared):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    path = folder / "generation_config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **declared}))
    return folder


def greedy(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return expected.greedy(model, PROMPT, 12, repetition_penalty=1.0)[0]


@pytest.fixture(scope="module")
def strict(tiny_folder, tmp_path_factory):
    """Each rule forbids what the model would say under the rules before it."""
    folder, declared = tmp_path_factory.mktemp("strict"), dict(SAMPLING)
    ids = greedy(tiny_folder)
    for name, rule in [
        ("begin_suppress_tokens", lambda ids: ids[:1]),
        ("suppress_tokens", lambda ids: ids[2:3]),
        ("bad_words_ids", lambda ids: [ids[4:7], ids[9:10]]),
    ]:
        declared[name], before = rule(ids), ids
        ids = greedy(with_config(tiny_folder, folder, **declared))
        assert ids != before
    return folder, ids


@pytest.mark.parametrize("backend", ["transformers", "llama_cpp", "mlx", "onnx"])
def test_greedy_text_is_that_of_transformers(strict, backend):
    folder, ids = strict
    with nbkit.load(folder, backend=backend, dtype="float32") as llm:
        gen = llm.generate(PROMPT, temperature=0, max_tokens=12)
        assert expected.ids_of(gen) == ids
        assert gen.tokens[0].rank == 2  # its numbers are still the raw ones
        assert llm.recommended == RECOMMENDED
        assert "--temperature 0.6 --top-k 20 --top-p 1 --repetition-penalty 1.1" in ready_view(llm, None).text


def test_a_model_in_memory_has_them_too(strict, tiny_tokenizer):
    folder, ids = strict
    with nbkit.load(transformers.AutoModelForCausalLM.from_pretrained(folder), tokenizer=tiny_tokenizer) as llm:
        assert expected.ids_of(llm.generate(PROMPT, temperature=0, max_tokens=12)) == ids
        assert llm.generate(PROMPT, config=llm.recommended, max_tokens=1).config.top_k == 20


def test_a_gguf_file_has_its_own(tiny_folder, tiny_gguf, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(llama_cpp_source() / "gguf-py"), *sys.path])
    import gguf

    banned = greedy(tiny_folder)[1:2]
    reader, writer = gguf.GGUFReader(tiny_gguf), gguf.GGUFWriter(path := tmp_path / "strict.gguf", "llama")
    for field in reader.fields.values():
        if not field.name.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(field.name, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.add_suppress_tokens(banned)
    writer.add_sampling_temp(0.6)
    writer.add_sampling_top_k(20)
    writer.add_sampling_penalty_repeat(1.1)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    with nbkit.load(path) as llm:
        ids = greedy(with_config(tiny_folder, tmp_path / "model", suppress_tokens=banned))
        assert expected.ids_of(llm.generate(PROMPT, temperature=0, max_tokens=12)) == ids
        assert llm.recommended == RECOMMENDED


@pytest.mark.parametrize(
    ("declared", "config"),
    [
        ({"eos_token_id": 2}, None),
        ({"temperature": "warm"}, None),
        ({"do_sample": True}, SamplerConfig(temperature=1, top_k=0, top_p=1)),
        ({"do_sample": False, "temperature": 0.7}, SamplerConfig(temperature=0, top_k=0, top_p=1)),
        ({"repetition_penalty": 1.2}, SamplerConfig(temperature=0, top_k=0, top_p=1, repetition_penalty=1.2)),
        ({"top_p": 0.9, "top_k": -1}, SamplerConfig(temperature=1, top_k=0, top_p=0.9)),
        ({"num_beams": 4, "top_k": 5}, nbkit.GenerationConfig(temperature=0, top_k=0, top_p=1, beams=4)),
        ({"num_beams": 4, "do_sample": True}, SamplerConfig(temperature=1, top_k=0, top_p=1)),
        ({"num_beams": 1, "length_penalty": 2}, None),
    ],
)
def test_what_is_recommended(declared, config):
    assert recommended(declared) == config


def test_a_damaged_list_is_refused(tiny_folder, tmp_path):
    with pytest.raises(NbkitError, match="not lists of ids"):
        nbkit.load(with_config(tiny_folder, tmp_path, bad_words_ids=[5, 6]))
