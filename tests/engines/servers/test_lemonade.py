"""What Lemonade Server does otherwise than the llama-server inside it. Its conformance is with the other backends'."""

import shlex

import httpx
import pandas as pd
import pytest
from PIL import Image

import nbkit
from nbkit import NbkitError
from tests.support.http_stand_ins import Scripted, StandIn, chunk
from tests.support.lemonade import TRAINED_CONTEXT, lemonade
from tests.support.reference import QUESTION, SMOL, logprobs_of

pytestmark = pytest.mark.heavy
GREEDY = {"temperature": 0, "max_tokens": 4}
COMPACT = '{"x": 1}\n' * 3
DIGIT = {"enum": [1]}
TEMPLATE = "{{ 'Do not think. ' * 9 if enable_thinking is false }}{{ greeting }}{{ messages[-1].content }}"


def record(*names, **more):
    return {"type": "object", "properties": dict.fromkeys(names, DIGIT) | more, "required": [*names, *more]}


def loaded(url):
    (model,) = httpx.get(f"{url}/v1/health", trust_env=False).json()["all_models_loaded"]
    return model


@pytest.fixture(scope="module")
def url(tiny_gguf, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lemonade")
    (folder / "cut.gguf").write_bytes(tiny_gguf.read_bytes()[:-5000])
    with lemonade(folder, smol=nbkit.convert(SMOL, "llama_cpp", "f32"), tiny=tiny_gguf, cut=folder / "cut.gguf") as url:
        yield url


@pytest.fixture(scope="module")
def llm(url):
    with nbkit.load(f"{url}/api/v1", model="smol") as llm:
        yield llm


@pytest.mark.parametrize("raw", [False, True])
def test_a_schemas_fields_keep_their_order(llm, raw):
    schema = record("why", inner={"$ref": "#/$defs/inner"}) | {"$defs": {"inner": record("b", "a")}}
    gen = llm.generate(COMPACT, schema=schema | {"additionalProperties": False}, raw=raw, temperature=0)
    assert (list(gen.value), list(gen.value["inner"]), gen.notes) == (["why", "inner"], ["b", "a"], ())


def test_fields_that_get_sorted_are_noted(llm):
    schema = record("b", "a") | {"additionalProperties": DIGIT}
    gen = llm.generate(COMPACT, schema=schema, raw=True, temperature=0, max_tokens=6)
    assert gen.text.lstrip("{ \n").startswith('"a"')
    assert "sorts this schema's fields" in gen.notes[0]


def test_a_table_is_answered_as_its_rows_are(llm):
    texts = [f"Say the number {number}." for number in range(4)]
    answers = llm.map(pd.DataFrame({"text": texts}), "{{text}}", **GREEDY)
    assert list(answers["output"]) == [llm.generate(text, **GREEDY).text for text in texts]


def test_refusals_inside_a_stream_are_explained(llm):
    with pytest.raises(NbkitError, match="leaves tools out of the prompt"):
        llm.generate(QUESTION, tools=[{"name": "now"}], **GREEDY)
    with pytest.raises(NbkitError, match="takes no images"):
        llm.generate(QUESTION, images=Image.new("RGB", (8, 8)))
    with pytest.raises(NbkitError, match="control token"):
        llm.generate(QUESTION, template_args={"greeting": "<|im_end|>"})
    assert None not in logprobs_of(llm.generate(QUESTION, **GREEDY))


def test_the_context_outlasts_another_models_turn(url):
    with nbkit.load(url, model="tiny", n_ctx=256) as llm:
        nbkit.load(url, model="smol").close()
        llm.generate("one", raw=True, grammar='root ::= "two"', max_tokens=8)
        assert (loaded(url)["model_name"], loaded(url)["recipe_options"]["ctx_size"]) == ("tiny", 256)
    with pytest.raises(NbkitError, match=f"context ends at {TRAINED_CONTEXT}"):
        nbkit.load(url, model="smol", n_ctx=2 * TRAINED_CONTEXT)


def test_a_loaded_models_own_options_stay_and_its_template_gets_variables(url, tmp_path):
    (tmp_path / "template").write_text(TEMPLATE)
    arguments = shlex.join(["--chat-template-file", str(tmp_path / "template")])
    body = {"model_name": "smol", "ctx_size": 256, "llamacpp_args": arguments}
    httpx.post(f"{url}/v1/load", json=body, trust_env=False, timeout=120).raise_for_status()
    before = loaded(url)["backend_url"]
    with nbkit.load(url, model="smol") as llm:
        assert (llm.info.n_ctx, loaded(url)["backend_url"]) == (256, before)
    with nbkit.load(url, model="smol", n_ctx=512) as llm:
        changes = {"think": True}, {"think": False}, {"think": True, "template_args": {"greeting": "Hi!\n"}}
        counts = [llm.generate("a", max_tokens=1, **each).profile.prompt_tokens for each in changes]
    assert counts == [1, 37, 4]


def test_a_model_that_does_not_load_is_an_error_of_load(url):
    with pytest.raises(NbkitError, match=r"did not load cut.*llama-server failed to start"):
        nbkit.load(url, model="cut")


def test_another_recipe_is_an_unknown_server_whose_refusal_comes_in_the_stream():
    class OnNpu(Scripted):
        def answer(self, method, path, body, handler):
            listing = 200, {"data": [{"id": "m", "owned_by": "lemonade", "recipe": "flm"}]}
            return listing if path == "/v1/models" else super().answer(method, path, body, handler)

    server = OnNpu([{"error": {"message": "logprobs is not supported", "status_code": 400}}], [chunk("Hi", "stop")])
    with server.serving() as url, nbkit.load(url) as llm:
        gen = llm.generate(QUESTION)
    assert (gen.text, "refused logprobs" in gen.notes[0], "top_k" in server.bodies[0]) == ("Hi", True, False)


def test_a_model_with_the_vision_label_is_a_vlm():
    class Seeing(StandIn):
        def answer(self, method, path, body, handler):
            entry = {"id": "m", "owned_by": "lemonade", "recipe": "llamacpp", "labels": ["chat", "vision"]}
            return 200, {"data": [entry], "all_models_loaded": [{"model_name": "m"}]}

    with Seeing().serving() as url, nbkit.load(url) as model:
        assert isinstance(model, nbkit.VLM)
