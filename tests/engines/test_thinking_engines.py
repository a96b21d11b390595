"""A model that really thinks, on every engine and on real servers."""

from contextlib import contextmanager

import pytest
import transformers

import nbkit
from nbkit import NbkitError
from tests.support import real_servers
from tests.support.http_stand_ins import Scripted, chunk
from tests.support.thinker import AFTER_THINKING, QUESTION, STYLES, THOUGHT, WITHOUT_THINKING, saved_thinker

ENGINES = ["transformers", "llama_cpp", "mlx", "onnx", "llama-server", pytest.param("vllm", marks=pytest.mark.vllm)]
EITHER = [AFTER_THINKING, WITHOUT_THINKING]


@pytest.fixture(scope="module", params=STYLES)
def folder(request, tmp_path_factory):
    return saved_thinker(request.param, tmp_path_factory.mktemp(request.param))


@contextmanager
def running(engine, folder, scratch):
    if engine == "llama-server":
        with real_servers.llama_server_for(scratch, "-m", nbkit.convert(folder, "llama_cpp", "f32")) as url:
            yield nbkit.load(url)
    else:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in real_servers.VLLM_ENV.items():
                patch.setenv(name, value)
            more = {"engine_args": {"enforce_eager": True}} if engine == "vllm" else {}
            yield nbkit.load(folder, backend=engine, dtype="float32", **more)


@pytest.mark.parametrize("engine", ENGINES)
def test_thinking_is_the_same_everywhere(engine, folder, tmp_path):
    with running(engine, folder, tmp_path) as llm, llm:

        def reply(prompt=QUESTION, **options):
            gen = llm.generate(prompt, **{"temperature": 0, "max_tokens": 100, **options})
            return gen.thinking, gen.answer

        assert reply() == (THOUGHT, AFTER_THINKING)
        assert all(token.logprob is not None for token in llm.last.tokens)
        assert reply(stop="\n") == (THOUGHT, "two")
        assert reply(stop=llm.last.tokens[-1].id)[0] == THOUGHT
        assert reply(think=False) == (None, WITHOUT_THINKING)
        assert reply(choices=EITHER) == (None, WITHOUT_THINKING)
        assert reply(choices=EITHER, think=True) == (THOUGHT, AFTER_THINKING)
        assert llm.last.profile.generated_tokens == len(llm.last.tokens)
        assert reply(schema={"const": 7}, think=True)[0] == THOUGHT
        assert llm.last.value == 7
        assert reply(choices=EITHER, think=True, max_tokens=3)[1] == ""
        assert (llm.last.answered, llm.last.stop_reason) == (False, "length")
        begun = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": "two", "thinking": THOUGHT}]
        assert reply(begun) == (None, "\nbee")
        for think, answer in [(None, WITHOUT_THINKING), (True, AFTER_THINKING)]:
            assert llm.score(answer, prompt=QUESTION, think=think).confidence > 0.9


def test_a_converted_model_reads_the_prompt_that_transformers_does(tmp_path):
    """llama.cpp's own SentencePiece puts a space after each special token."""
    folder, asked = saved_thinker("opened", tmp_path, prefix_space=True), [{"role": "user", "content": QUESTION}]
    ids = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(asked, add_generation_prompt=True)
    with nbkit.load(folder, backend="llama_cpp", quant="f32") as llm:
        gen = llm.generate(asked, temperature=0)
    assert (gen.prompt_ids, gen.answer) == (ids["input_ids"], AFTER_THINKING)


@pytest.mark.parametrize("parsed", [True, False], ids=["that it knows to think", "that it does not"])
def test_on_ollama(parsed, tmp_path):
    folder = saved_thinker("opened", tmp_path)
    thought = "{{ if .Thinking }}<think>\n{{ .Thinking }}\n</think>\n\n{{ end }}" if parsed else ""
    skipped = "{{ if and $.IsThinkSet (not $.Think) }}\n</think>\n\n{{ end }}" if parsed else ""
    template = (
        '{{ range .Messages }}<|start|>{{ .Role }}{{ if eq .Role "assistant" }}' + thought + "{{ .Content }}</s>"
        "{{ else }}<|message|>{{ .Content }}<|stop|>{{ end }}{{ end }}<|start|>assistant<think>\n" + skipped
    )
    gguf = nbkit.convert(folder, "llama_cpp", "f32")
    with real_servers.ollama_for(tmp_path, gguf, template=template) as url, nbkit.load(url) as llm:
        gen = llm.generate(QUESTION, temperature=0, stop="\n", max_tokens=100)
        assert (gen.thinking, gen.answer) == (THOUGHT, "two")
        with pytest.raises(NbkitError, match="carry that turn on"):
            llm.generate([{"role": "user", "content": QUESTION}, {"role": "assistant", "content": "two"}])
        held = {"schema": {"enum": [7]}, "temperature": 0, "max_tokens": 100}
        if parsed:
            assert llm.generate(QUESTION, temperature=0, think=False).answer == WITHOUT_THINKING
            assert (llm.generate(QUESTION, **held).thinking, llm.last.value) == (None, 7)
            assert (llm.generate(QUESTION, think=True, **held).thinking, llm.last.value) == (THOUGHT, 7)
        else:
            with pytest.raises(NbkitError, match="opens a thought"):
                llm.generate(QUESTION, **held)


def test_on_an_unknown_server():
    split = [chunk(reasoning_content="a\nb"), chunk("Oslo\nNo", "stop")]
    unsplit = [chunk("Hm.\n</think>"), chunk("\n\nOslo", "stop")]
    with Scripted(split, unsplit, [chunk(reasoning="Hm.", finish="stop")]).serving() as url, nbkit.load(url) as llm:
        assert (llm.generate("x", stop="\n").thinking, llm.last.answer) == ("a\nb", "Oslo")
        assert (llm.generate("x").thinking, llm.last.answer) == ("Hm.", "Oslo")
        assert (llm.generate("x", schema={"type": "object"}).answered, llm.last.value) == (False, None)
        with pytest.raises(NbkitError, match="carry that turn on"):
            llm.generate([{"role": "user", "content": "x"}, {"role": "assistant", "content": "y"}])


def called(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": arguments}}
    return [
        {"role": "user", "content": "Capital?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": {"type": "city"}},
    ]


def test_calls_go_to_a_server_in_its_own_form(ollama):
    server = Scripted([chunk("Oslo", "stop")])
    with server.serving() as url, nbkit.load(url) as llm:
        llm.generate(called({"land": "Norway"}))
        _, call, result = server.bodies[-1]["messages"]
        assert (call["content"], call["tool_calls"][0]["function"]["arguments"]) == (None, '{"land": "Norway"}')
        assert result["content"] == '{"type": "city"}'
    with nbkit.load(ollama) as llm:
        assert "Capital?" in llm.generate(called('{"land": "Norway"}'), max_tokens=1).prompt
