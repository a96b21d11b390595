"""Servers that misbehave, on loopback; and what is particular to each real one."""

import pickle

import httpx
import pytest

import nbkit
from nbkit import NbkitError
from nbkit.engines.servers import connection
from tests.support import reference as expected
from tests.support.http_stand_ins import MindIE, Scripted, chunk
from tests.support.reference import QUESTION, ids_of, logprobs_of
from tests.support.servers import free_port

KEY = "sk-not-a-real-key"
DONE = [chunk(finish="stop"), "data: [DONE]"]
STALL = Scripted.STALL


def entry(text, logprob, *top):
    alternatives = [{"token": other, "logprob": value} for other, value in top]
    return {"token": text, "logprob": logprob, "top_logprobs": alternatives}


def answer(*replies, **options):
    server = Scripted(*replies)
    with server.serving() as url, nbkit.load(url) as llm:
        return llm.generate("hi", **options), llm, server


def test_odd_but_legal_chunks_are_read():
    noise = [": keep-alive", {"choices": []}, {"id": "x"}, "event: ping", chunk(None, role="assistant")]
    usage = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 4}}
    generation, _, _ = answer([*noise, chunk("a\u2028b"), *noise, chunk("c", "stop"), usage])
    assert (generation.text, generation.stop_reason) == ("a\u2028bc", "eos")
    assert (generation.profile.prompt_tokens, generation.profile.generated_tokens) == (9, 3)


def test_a_server_that_ignores_stream_still_answers():
    generation, _, _ = answer((200, {"choices": [{"message": {"content": "whole"}, "finish_reason": "stop"}]}))
    assert generation.text == "whole"


def test_without_logprobs_the_text_is_plain_and_says_why():
    generation, llm, _ = answer([chunk("plain"), *DONE])
    view = generation.heatmap()
    assert "sent no logprobs" in view.text
    assert "probability" not in view.html
    assert (generation.confidence, generation.tokens[0].logprob, llm.capabilities.logprobs) == (None, None, False)


def test_a_server_that_refuses_logprobs_is_asked_again_without():
    generation, _, server = answer((400, {"error": {"message": "logprobs is not supported"}}), [chunk("a"), *DONE])
    assert (generation.text, ["logprobs" in body for body in server.bodies]) == ("a", [True, False])
    assert "logprobs is not supported" in generation.notes[0]


def test_thinking_without_logprobs_does_not_switch_them_off():
    reply = [chunk(reasoning_content="hm"), chunk("a", logprobs={"content": [entry("a", -0.1)]}), *DONE]
    generation, llm, _ = answer(reply)
    assert (generation.notes, generation.tokens[1].logprob, llm.capabilities.logprobs) == ((), -0.1, True)


def test_done_ends_a_stream_that_stays_open_and_other_endings_are_named():
    generation, _, _ = answer([chunk("a"), "data: [DONE]", STALL])
    assert (generation.text, generation.stop_reason, generation.profile.generated_tokens) == ("a", "eos", None)
    assert "content_filter" in answer([chunk("a", "content_filter")])[0].notes[-1]


def test_engine_args_add_fields_but_cannot_override_an_option():
    server = Scripted(DONE)
    with server.serving() as url:
        nbkit.load(url, engine_args={"top_k": 3}).generate("hi")
        with pytest.raises(NbkitError, match="Pass it to generate"):
            nbkit.load(url, engine_args={"seed": 3})
        with pytest.raises(NbkitError, match="Check the address"):
            nbkit.load(url, backend="vllm")
    assert server.bodies[0]["top_k"] == 3


def test_several_tokens_in_a_chunk_and_an_end_token():
    two = {"content": [entry("a", -0.5, ("b", -0.1), ("a", -0.5)), entry("c", -9999.0, ("d", -0.1))]}
    generation, _, _ = answer([chunk("ac", logprobs=two), chunk("", "stop", {"content": [entry("<e>", -0.2)]})])
    found = [(token.text, token.logprob, token.rank, token.entropy) for token in generation.tokens]
    assert found == [("a", -0.5, 2, None), ("c", float("-inf"), None, None)]
    assert generation.end_token.logprob == -0.2


def test_thinking_that_the_server_splits_off_is_kept():
    generation, _, _ = answer([chunk(reasoning_content="hm"), chunk(reasoning_content="m"), chunk("Yes"), *DONE])
    assert (generation.thinking, generation.answer) == ("hmm", "Yes")


def test_a_default_that_cannot_be_honoured_is_left_out_and_an_option_refused():
    generation, _, server = answer([chunk("a"), *DONE], seed=5)
    assert (generation.config.top_k, "top_k" in server.bodies[0]) == (None, False)
    assert {"temperature": 0.8, "top_p": 0.95, "seed": 5, "max_tokens": 1024}.items() <= server.bodies[0].items()
    with pytest.raises(NbkitError, match="top_k"):
        answer(DONE, top_k=40)


def test_a_limit_of_the_servers_own_is_named():
    generation, _, _ = answer([chunk("a", "length"), {"usage": {"completion_tokens": 1}}])
    assert (generation.stop_reason, "limit of its own" in generation.notes[-1]) == ("length", True)


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ([], "stopped before the answer ended"),
        ([{"error": {"message": "out of memory"}}], "out of memory"),
        ([{"object": "error", "message": "no room"}], "no room"),
        (['data: {"choi'], "not JSON"),
        ([STALL], "sent nothing for 0.3 s"),
    ],
)
def test_a_failure_mid_stream_keeps_the_text_and_is_not_retried(ending, message):
    server = Scripted([chunk("so "), chunk("far"), *ending])
    with server.serving() as url, nbkit.load(url, timeout=0.3) as llm:
        with pytest.raises(NbkitError, match=message):
            llm.generate("hi")
        assert (llm.last.text, llm.last.stop_reason, len(server.bodies)) == ("so far", "error", 1)


def test_a_busy_server_is_retried_a_bounded_number_of_times():
    busy = (429, {"error": "slow down"})
    assert answer(busy, busy, [chunk("a"), *DONE])[0].text == "a"
    server = Scripted(busy)
    with server.serving() as url, pytest.raises(NbkitError, match=r"429 \(slow down\)"):
        nbkit.load(url).generate("hi")
    assert len(server.bodies) == 3


def test_the_key_is_sent_but_reaches_no_output_or_file(monkeypatch, tmp_path):
    monkeypatch.setenv("NBKIT_API_KEY", KEY)
    server = Scripted([chunk("a"), *DONE], (401, {"error": {"message": f"Bad key: {KEY}"}}))
    with server.serving() as url, nbkit.load(url, api_key_env="NBKIT_API_KEY") as llm:
        generation = llm.generate("hi")
        with pytest.raises(NbkitError, match=r"401.*Check the key") as caught:
            llm.generate("hi")
    assert {key for _, _, key in server.seen} == {f"Bearer {KEY}"}
    assert len(server.bodies) == 2
    generation.save(tmp_path / "g.json")
    shown = [caught.getrepr(style="short"), repr(llm), generation.heatmap().html, pickle.dumps(generation)]
    assert KEY not in "".join(map(str, [*shown, (tmp_path / "g.json").read_text()]))


def test_a_secret_in_the_wrong_place_is_refused_without_repeating_it():
    for source, options in [(f"http://me:{KEY}@127.0.0.1:1", {}), ("http://127.0.0.1:1", {"api_key_env": KEY})]:
        with pytest.raises(NbkitError) as caught:
            nbkit.load(source, **options)
        assert KEY not in str(caught.value)


def test_a_key_goes_only_where_it_was_sent(monkeypatch):
    for name in ("NBKIT_API_KEY", "OPENAI_API_KEY"):
        monkeypatch.setenv(name, KEY)
    assert {key for _, _, key in answer([chunk("a"), *DONE])[2].seen} == {None}
    urls = ["https://api.openai.com/v1", "http://api.openai.com/v1", "https://api.openai.com.example/v1"]
    assert [connection._key_from_environment(None, httpx.URL(url)) for url in urls] == [KEY, None, None]


@pytest.mark.parametrize("reply", [STALL, [chunk("a"), STALL]], ids=["before the headers", "mid-stream"])
def test_cancelling_disconnects_even_from_a_silent_server(reply):
    server = Scripted(reply)
    with server.serving() as url, nbkit.load(url) as llm:
        stream = llm.stream("hi")
        assert server.stalled.wait(20)
        stream.close()
        assert server.hung_up.wait(20)
        assert stream.result().stop_reason == "user"


def test_choosing_a_model():
    with Scripted(models=("alpha", "beta")).serving() as url:
        assert nbkit.load(f"{url}/v1/", model="beta").info.source == "beta"
        for options, message in [({}, "one of: alpha, beta"), ({"model": "betta"}, "Did you mean beta")]:
            with pytest.raises(NbkitError, match=message):
                nbkit.load(url, **options)
    with pytest.raises(NbkitError, match="Nothing answers"):
        nbkit.load(f"http://127.0.0.1:{free_port()}")


def test_llama_server_scores_parts_of_characters_as_transformers_does(llama_server, reference, tokenizer):
    text = "A fox 🦊 (狐)"
    with nbkit.load(llama_server) as llm:
        scores = llm.score(text)
        assert llm.server_stats()["llamacpp:tokens_predicted_total"] > 0
    assert ids_of(scores) == tokenizer.encode(text)
    assert logprobs_of(scores)[1:] == pytest.approx(expected.logprobs(reference, ids_of(scores)), abs=0.02)


def test_llama_servers_silence_about_a_token_is_unknown_not_certain(llama_server):
    with nbkit.load(llama_server) as llm:
        generation = llm.generate("🦊 🦊 🦊 🦊 🦊", raw=True, temperature=0, max_tokens=3)
    assert [(t.text, t.logprob is None) for t in generation.tokens] == [("", True), ("", True), (" 🦊", False)]
    assert generation.confidence is None


@pytest.mark.parametrize("server", ["llama_server", "ollama"])
def test_a_real_server_ends_and_fills_its_context_as_an_engine_does(request, server):
    with nbkit.load(request.getfixturevalue(server), model="smol", n_ctx=512) as llm:
        short = llm.generate("What is the capital of France? Be brief.", temperature=0, max_tokens=60)
        full = llm.generate("one two " * 253, raw=True, temperature=0)
    assert (short.stop_reason, "Paris" in short.text, short.profile.generated_tokens) == (
        "eos",
        True,
        len(short.tokens),
    )
    assert short.profile.decoding_speed > 0
    assert (full.stop_reason, 0 < len(full.tokens) < 8) == ("context", True)


def test_llama_servers_own_timings_are_used(llama_server):
    with nbkit.load(llama_server) as llm:
        _, again = (llm.generate(QUESTION, max_tokens=3).profile for _ in range(2))
    assert (again.cached_tokens, again.prompt_tokens) == (35, 36)
    assert again.prompt_time_s < again.ttft_s


def test_mindie_wants_a_certificate_and_has_limits_and_statistics(llama_server, tmp_path):
    server = MindIE(llama_server, tmp_path)
    with server.both_ports() as (url, management_url):
        for partial in ({}, {"ca_cert": server.files["ca_cert"]}):
            with pytest.raises(NbkitError, match="cert"):
                nbkit.load(url, backend="mindie", **partial)
        with pytest.raises(NbkitError, match="management_url"):
            nbkit.load(url, **server.files).server_stats()
        llm = nbkit.load(url, backend="mindie", engine_args={"management_url": management_url}, **server.files)
        assert llm.server_stats() == {"TTFT": 41, "TBT": 9, "waitingInferRequestNum": 0}
        for options, limit in [({"top_logprobs": 21}, "0 to 20"), ({"top_logprobs": 6, "raw": True}, "0 to 5")]:
            with pytest.raises(NbkitError, match=limit):
                llm.generate("hi", temperature=0, **options)
        raw = llm.generate("one, two,", temperature=0, raw=True, max_tokens=1).tokens[0]
        assert (raw.text, raw.rank, len(raw.top)) == (" three", 1, 5)
        sampled = llm.generate("hi", max_tokens=2, seed=0)
        assert (sampled.tokens[0].logprob, sampled.config.top_logprobs) == (None, 0)
        assert "after temperature" in sampled.notes[0]
