"""Telling what a server is: whose logprobs it sends, routers, drafts, and replies of the wrong shape."""

import shutil

import httpx
import pytest
import torch
import transformers

import nbkit
from nbkit import NbkitError
from tests.support import reference as expected
from tests.support.http_stand_ins import Proxy, Relay, Sampling, Scripted, chunk
from tests.support.real_servers import llama_server_for, ollama_for
from tests.support.reference import QUESTION, SMOL, ids_of, logprobs_of

RAW = torch.tensor(list(Sampling.LOGITS.values())).log_softmax(0)[:5].tolist()
SCHEMA = {"schema": {"type": "string"}}
SGLANG = ("sglang", "penalty", "constraint", "temperature")
VLLM = ("vllm", "constraint")
PROCESSED_VLLM = (*VLLM, "penalty", "temperature", "top_p")
OWN_ROUTES = ("/props", "/tokenize", "/api/version", "/api/chat")


@pytest.fixture(scope="module")
def gguf():
    return nbkit.convert(SMOL, "llama_cpp", "f32")


@pytest.fixture(scope="module")
def router(gguf, tiny_gguf, tmp_path_factory):
    folder = tmp_path_factory.mktemp("router")
    presets = f"[a b+c]\nmodel = {gguf}\nc = 256\nalias = short\n"
    presets += f"[vectors]\nmodel = {tiny_gguf}\nembeddings = 1\npooling = mean\n"
    (folder / "presets.ini").write_text(presets)
    with llama_server_for(folder, "--models-preset", folder / "presets.ini", "--models-max", 1) as url:
        yield url


def first_token(server, engine_args=None, **options):
    with server.serving() as url, nbkit.load(url, engine_args=engine_args) as llm:
        generation, again = (llm.generate("hi", max_tokens=1, **options) for _ in range(2))
    assert (generation.text, generation.notes, logprobs_of(generation)) == ("a", again.notes, logprobs_of(again))
    return generation


@pytest.mark.parametrize(
    ("server", "options"),
    [
        (("other",), {"temperature": 0.5}),
        (("other",), {"raw": True}),
        (("other",), SCHEMA),
        (("other", "temperature", "top_p"), {"temperature": 0}),
        (("other", "temperature", "top_p"), {"temperature": 1, "top_p": 1}),
        (SGLANG, {"temperature": 0}),
        (SGLANG, {"temperature": 1, "top_p": 0.5}),
        (SGLANG[:-1], {"temperature": 0.5}),
        (VLLM, {"temperature": 0.5, "presence_penalty": 1, "top_k": 2}),
        (PROCESSED_VLLM, {"temperature": 0}),
    ],
)
def test_raw_logprobs_are_kept(server, options):
    generation = first_token(Sampling(*server), **options)
    assert [other.logprob for other in generation.tokens[0].top] == pytest.approx(RAW)
    assert (generation.tokens[0].logprob, generation.notes) == (pytest.approx(RAW[0]), ())


@pytest.mark.parametrize(
    ("server", "options", "reason"),
    [
        (("other", "temperature"), {"temperature": 0.5}, "after temperature"),
        (("other", "temperature"), {"temperature": 0.99, "raw": True}, "after temperature"),
        (("other", "top_p"), {"temperature": 1}, "top-p"),
        (("other", "top_p"), {"temperature": 1, "top_p": 1, "engine_args": {"top_k": 2}}, "top-k"),
        (("other", "greedy"), {"temperature": 0}, "greedy"),
        (("other", "penalty"), {"temperature": 0, "presence_penalty": 0.1}, "penalty"),
        (("other", "penalty"), {"temperature": 0, "engine_args": {"repetition_penalty": 1.2}}, "penalty"),
        (("other", "constraint"), {"temperature": 0, **SCHEMA}, "constraint"),
        (SGLANG, {"temperature": 0.5}, "use temperature=0"),
        (SGLANG, {"temperature": 0, **SCHEMA}, "without a constraint"),
        (VLLM, {"temperature": 0, "regex": "a|b"}, "constraint"),
        (PROCESSED_VLLM, {}, "after temperature"),
        (PROCESSED_VLLM, {"temperature": 0, "min_tokens": 1}, "penalty or bias"),
        (("vllm", "no softmax"), {"temperature": 0}, "--logprobs-mode"),
    ],
)
def test_other_numbers_are_left_out_with_the_reason(server, options, reason):
    generation = first_token(Sampling(*server), **options)
    token, (note,) = generation.tokens[0], generation.notes
    assert (token.logprob, token.rank, list(token.top), generation.confidence) == (None, None, [], None)
    assert (reason in note, token.id) == (True, ord("a") if server[0] == "vllm" else None)


def test_trials_are_made_once_and_only_where_they_are_needed():
    with (server := Sampling("other")).serving() as url, nbkit.load(url) as llm:
        counts = []
        for temperature in (0, 0.5, 0.7):
            server.seen.clear()
            llm.generate("hi", temperature=temperature, top_p=1)
            counts.append(len(server.seen))
        with pytest.raises(NbkitError, match=r"penalty.*leave out top_logprobs"):
            llm.generate("hi", top_logprobs=3, presence_penalty=1)
    assert counts == [1, 4, 1]


def test_logits_from_vllm_are_not_taken_for_scores():
    with Sampling(*VLLM).serving() as url, nbkit.load(url) as llm:
        assert logprobs_of(llm.score("abc"))[1:] == pytest.approx(RAW[1:3])
    with Sampling("vllm", "no softmax").serving() as url, pytest.raises(NbkitError, match="--logprobs-mode"):
        nbkit.load(url).score("ff", top_logprobs=0)


@pytest.mark.parametrize("kind", ["llama_server", "ollama", "disguised"])
def test_a_real_server_behind_a_proxy_keeps_its_heatmap(request, kind, reference, tokenizer):
    upstream = request.getfixturevalue(kind.replace("disguised", "llama_server"))
    proxy, penalty = (Relay(upstream), 0) if kind == "disguised" else (Proxy(upstream, OWN_ROUTES), 1)
    with proxy.serving() as url, nbkit.load(url) as llm:
        generation = llm.generate(QUESTION, temperature=0.5, presence_penalty=penalty, max_tokens=1, seed=0)
    with nbkit.load(upstream) as direct:  # Ollama has a template of its own
        prompt = direct.generate(QUESTION, max_tokens=1, temperature=0).prompt
    raw = expected.rows(reference, tokenizer.encode(prompt))[-1].topk(5).values.tolist()
    assert [each.logprob for each in generation.tokens[0].top] == pytest.approx(raw, abs=0.05)
    assert any("Only this server's OpenAI routes" in note for note in generation.notes) == (kind != "disguised")


def test_a_router_generates_scores_embeds_and_counts(router, reference, tiny_folder):
    tiny_model = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder, dtype=torch.float32).model
    with nbkit.load(router, model="short") as llm:
        assert (llm.info.source, llm.info.n_ctx) == ("a b+c", 256)
        scores = llm.score("one two three")
        assert logprobs_of(scores)[1:] == pytest.approx(expected.logprobs(reference, ids_of(scores)), abs=0.05)
        with nbkit.load(router, model="vectors", task="embed") as embedder:  # which unloads the other
            ids = torch.tensor([embedder.tokenize("one two")])
            mean = tiny_model(ids).last_hidden_state[0].mean(0).tolist()
            assert embedder.embed(["one two"], normalize=False)[0].tolist() == pytest.approx(mean, abs=0.02)
        generation = llm.generate("one two", raw=True, temperature=0, max_tokens=4)
        assert generation.text == llm.generate(generation.prompt_ids, temperature=0, max_tokens=4).text != ""
        assert llm.server_stats()["llamacpp:tokens_predicted_total"] == 8
    with pytest.raises(NbkitError, match="one of: a b\\+c, vectors"):
        nbkit.load(router)


def test_a_router_that_lists_no_sizes_works_too(router):
    def older(route, value):
        for entry in value["data"] if route == "/v1/models" else ():
            entry.pop("meta", None)

    with Proxy(router, alter=older).serving() as url, nbkit.load(url, model="short") as llm:
        assert llm.detokenize(llm.tokenize("one two")) == "one two"


def test_a_router_that_will_not_load_the_model_says_so(tiny_gguf, tmp_path):
    shutil.copy(tiny_gguf, tmp_path / "only.gguf")
    with llama_server_for(tmp_path, "--models-dir", tmp_path, "--no-models-autoload") as url:
        for model, message in [(None, "has not loaded only.*--no-models-autoload"), ("other", "has no model other")]:
            with pytest.raises(NbkitError, match=message):
                nbkit.load(url, model=model)


@pytest.mark.parametrize("drafting", ["draft-simple", "ngram-simple"])
def test_drafted_tokens_have_ids_and_a_reason_but_no_numbers(drafting, gguf, llama_server, tmp_path):
    options = {"raw": True, "temperature": 0, "max_tokens": 8}
    prompt = "one two three four " * 6 + "one"
    ngrams = ["--spec-ngram-simple-size-n", 2, "--spec-ngram-simple-size-m", 4]
    draft = ["-md", gguf, "--spec-draft-n-max", 4] if drafting == "draft-simple" else ngrams
    with nbkit.load(llama_server) as llm:
        plain, scores = llm.generate(prompt, **options), llm.score("one two")
    with (
        llama_server_for(tmp_path, "-m", gguf, "-c", 512, "--spec-type", drafting, *draft) as url,
        nbkit.load(url) as llm,
    ):
        generation = llm.generate(prompt, **options)
        assert logprobs_of(llm.score("one two"))[1:] == pytest.approx(logprobs_of(scores)[1:], abs=0.01)
        asked = {"prompt": prompt, "temperature": 0, "max_tokens": 8, "logprobs": 5}
        whole = httpx.post(f"{url}/v1/completions", json=asked, trust_env=False, timeout=None).json()
    assert (generation.text, ids_of(generation)) == (plain.text, ids_of(plain))
    assert (None in logprobs_of(generation), generation.confidence) == (True, None)
    assert "speculative decoding" in generation.notes[0]
    with Scripted((200, whole)).serving() as url:  # as from a proxy that does not stream
        unstreamed = nbkit.load(url).generate(prompt, **options)
    assert "speculative decoding" in unstreamed.notes[0]
    for each in (generation, unstreamed):
        assert each.tokens[0].logprob == pytest.approx(plain.tokens[0].logprob, abs=0.01)
        assert 0 not in logprobs_of(each)


def test_ollama_loads_the_model_once(tiny_gguf, tmp_path):
    with ollama_for(tmp_path, tiny_gguf) as upstream, (proxy := Proxy(upstream)).serving() as url:
        llm = nbkit.load(url, n_ctx=256)
        for raw in (False, True):
            llm.generate("one", raw=raw, max_tokens=2)
    assert (tmp_path / "log").read_text().count("loaded runners") == 1
    # Later releases than this one also load it again when `shift` changes.
    sent = [body for path, body, _ in proxy.seen if path in ("/api/chat", "/api/generate")]
    assert [(body.get("shift"), body["options"]["num_ctx"]) for body in sent] == [(False, 256)] * 4


def without(route, *path):
    return replaced(route, *path, value=without)


def replaced(route, *path, value):
    def alter(asked, reply):
        if asked == route:
            for key in path[:-1]:
                reply = reply[key]
            reply.pop(path[-1], None) if value is without else reply.update({path[-1]: value})

    return alter


@pytest.mark.parametrize(
    ("kind", "alter", "message"),
    [
        ("llama_server", without("/v1/models", "data", 0, "meta"), "/v1/models .* meta is missing"),
        ("llama_server", without("/v1/models", "data"), "data is missing"),
        (
            "llama_server",
            without("/props", "default_generation_settings", "n_ctx"),
            "/props .*settings.n_ctx is missing",
        ),
        ("llama_server", replaced("/props", "modalities", value=["vision"]), "modalities is a list, not an object"),
        ("llama_server", replaced("/tokenize", "tokens", value=[1]), r"tokens\[0\] is a whole number, not an object"),
        ("llama_server", without("/completion", "content"), "/completion .* content is missing"),
        ("llama_server", replaced("/completion", "timings", value={"prompt_ms": "1"}), "prompt_ms is text"),
        ("llama_server", without("/completion", "completion_probabilities"), "completion_probabilities is missing"),
        ("llama_server", without("/detokenize", "content"), "/detokenize .* content is missing"),
        ("llama_server", without("/none", "none"), "/metrics .* no Prometheus metrics"),
        ("ollama", without("/api/version", "version"), "version is missing"),
        ("ollama", replaced("/api/ps", "models", value=None), "/api/ps .* models is null, not a list"),
        ("ollama", replaced("/api/show", "capabilities", value=3), "capabilities is a whole number"),
        ("ollama", without("/api/chat", "message"), "/api/chat .* message is missing"),
    ],
)
def test_a_known_servers_odd_reply_is_named(request, kind, alter, message):
    def use(url):
        with nbkit.load(url) as llm:
            llm.generate("one", temperature=0, max_tokens=2)
            llm.score("one two")
            llm.detokenize([5])
            llm.server_stats()

    proxy = Proxy(request.getfixturevalue(kind), alter=alter)
    with proxy.serving() as url, pytest.raises(NbkitError, match=message):
        use(url)


def test_an_embedding_servers_odd_reply_is_named(router):
    proxy = Proxy(router, alter=without("/props", "default_generation_settings"))
    with proxy.serving() as url, pytest.raises(NbkitError, match="default_generation_settings is missing"):
        nbkit.load(url, model="vectors", task="embed")


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ([{"output": "a"}], "choices is missing"),
        ([{"choices": {"delta": {}}}], "choices is an object, not a list"),
        ([chunk(["a"])], r"choices\[0\].delta.content is a list, not text"),
        ([chunk("a", logprobs={"content": [{"token": "a", "logprob": "-1"}]})], "logprob is text, not a number"),
        (["data: [1]"], "it is a list, not an object"),
    ],
)
def test_any_servers_odd_chunk_is_named(reply, message):
    with Scripted(reply).serving() as url, pytest.raises(NbkitError, match=message):
        nbkit.load(url).generate("hi")


@pytest.mark.parametrize(("after", "shown"), [((), True), (("temperature",), False)])
def test_a_server_whose_chats_begin_with_thinking_is_tried_on_its_completions(after, shown):
    class Thinking(Sampling):
        def answer(self, method, path, body, handler):
            status, events = super().answer(method, path, body, handler)
            if "chat" not in path:
                return status, events
            return status, [chunk(reasoning_content="Hm", finish="length"), *events][: body["max_tokens"]]

    with Thinking("other", *after).serving() as url, nbkit.load(url) as llm:
        assert llm.generate("hi", temperature=0.5).tokens[-1].logprob == (pytest.approx(RAW[0]) if shown else None)


def test_a_prompt_that_an_unknown_server_cut_is_an_error():
    server = Scripted([{**chunk("a", "stop"), "usage": {"prompt_tokens": 512}}])
    with server.serving() as url, nbkit.load(url) as llm:
        assert llm.generate("word " * 400).text == "a"
        with pytest.raises(NbkitError, match="cut the prompt: it read 512 tokens of 600 words"):
            llm.generate("word " * 600)
