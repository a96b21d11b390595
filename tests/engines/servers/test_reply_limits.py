"""Servers that send too much or too little, and where a key may go."""

import gzip
import json
import time
from urllib.parse import quote

import numpy as np
import pytest

import nbkit
from nbkit import ModelConfig, NbkitError
from nbkit.engines.servers import connection
from nbkit.engines.servers.connection import Connection
from tests.support import capped
from tests.support.floods import END, OK, ROUTES, ask, event, sending
from tests.support.http_stand_ins import Scripted, chunk

KEY = "not/a+real\\key"
CHAT = "chat/completions"
SIZE, SLOW = r"over 3\d MB, which is the limit", "sent nothing for 0.3 s, or only pings or a trickle"
ON_EVERY_ROUTE = {
    "one line": ("endless(b'a')", SIZE),
    "an indented document": (r"endless(b' 1,\n', OK + b'{\n')", SIZE),
    "a compressed bomb": ("compressed(1)", SIZE),
    "a bomb in a bomb": ("compressed(2)", "compressed its reply in a way that was not asked for"),
    "an error": (r"endless(b'no ', b'HTTP/1.0 500 Oops\r\n\r\n')", r"answered 500 \(no no"),
    "a deep error": (r"[b'HTTP/1.0 500 Oops\r\n\r\n', b'[' * 10**5]", r"answered 500 \(\[\["),
    "deep JSON": ("[OK, b'{\"a\":' * 10**5]", "nested deeper"),
    "empty lists": ("[OK, b'{\"a\":[', b'[[[]]],' * 4_000_000, b'0]}']", r"over 4,\d+,\d+ JSON values"),
    "a trickle": ("slowly(b' '), 0.3", SLOW),
    "a trickle of headers": (r"slowly(b'a', b'HTTP/1.0 200 OK\r\nX: '), 0.3", SLOW),
    "interim replies": (r"slowly(b'HTTP/1.1 102 Processing\r\n\r\n', b''), 0.3", SLOW),
}
IN_A_STREAM = {
    "pings": (r"endless(b': ping\n\n')", "over 10,000 pings"),
    "blank lines": (r"endless(b'\n'), max_tokens=10**9", "over 10,000 pings"),
    "empty events": ("endless(event(chunk('')))", "over 10,000 pings or empty events"),
    "slow pings": (r"slowly(b': ping\n\n'), 0.3", SLOW),
    "slow empty events": ("slowly(event(chunk(''))), 0.3", SLOW),
    "tokens that are no part of the answer": ("endless(event({'text': 'a'}))", "more tokens than were asked for"),
    "huge tokens": ("endless(event(chunk('a' * 10**6))), max_tokens=10**9", "an answer of over 32 MB"),
    "one line, for any number of tokens": ("endless(b'a'), max_tokens=10**9", "a line of over 64 MB"),
}
CASES = {f"{name}, {route}": (route, *case) for name, case in ON_EVERY_ROUTE.items() for route in ROUTES}
CASES |= {name: (CHAT, *case) for name, case in IN_A_STREAM.items()}


@pytest.fixture(scope="module")
def outcomes():
    asked = {name: f"ask({route!r}, {arguments})" for name, (route, arguments, _) in CASES.items()}
    asked["past max_tokens"] = f"ask({CHAT!r}, endless(event(chunk('a'))), max_tokens=5).text"
    return capped.outcomes("from tests.support.floods import *", asked)


@pytest.mark.parametrize("name", CASES)
def test_a_reply_past_a_limit_is_refused_under_a_memory_cap(outcomes, name):
    assert capped.is_refusal(outcomes[name], CASES[name][2]), outcomes[name]


def test_tokens_past_max_tokens_are_not_read(outcomes):
    assert outcomes["past max_tokens"] == "aaaaa"


def test_pings_carry_a_long_prefill_past_the_limit_on_silence(monkeypatch):
    def reply():
        yield OK
        for _ in range(250):
            time.sleep(0.01)
            yield b": ping\n\n" + event(chunk(""))
        yield event(chunk("late")) + END

    monkeypatch.setattr(connection, "DEFAULT_TIMEOUT_S", 2)
    assert ask(CHAT, reply()).text == "late"


def test_a_long_answer_may_have_more_lines_than_pings_may():
    assert ask(CHAT, [OK, (b"event: token\nid: 1\n" + event(chunk("a"))) * 12_000, END], max_tokens=20_000).text == (
        "a" * 12_000
    )


def test_a_compressed_reply_is_read():
    head = b"HTTP/1.0 200 OK\r\nContent-Encoding: gzip\r\n\r\n"
    assert ask(CHAT, [head, gzip.compress(event(chunk("small")) + END)]).text == "small"


def test_a_big_batch_of_vectors_has_room():
    row = json.dumps({"embedding": [-0.012345678901234567] * 4096})
    reply = f'{{"data": [{",".join([row] * 400)}]}}'.encode()
    assert len(reply) > 36e6
    with sending("embeddings", [OK, reply]) as url, nbkit.load(url, task="embed") as embedder:
        assert np.shape(embedder.embed([f"text {n}" for n in range(400)], batch_size=400)) == (400, 4096)


def test_the_logprobs_of_a_long_prompt_have_room():
    row = json.dumps({n: {"logprob": -1.2345678901234567, "rank": n, "decoded_token": " word"} for n in range(21)})
    reply = f'{{"prompt_logprobs": [{",".join([row] * 24_000)}]}}'.encode()
    assert len(reply) > 36e6
    with sending("completions", [OK, reply]) as url:
        body = {"prompt": [1] * 24_000, "max_tokens": 1, "prompt_logprobs": 20}
        assert len(Connection(url, ModelConfig()).call(f"{url}/v1/completions", body)["prompt_logprobs"]) == 24_000


@pytest.fixture
def keyed(monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    return {"api_key_env": "MY_KEY"}


def test_a_redirect_is_not_followed(keyed):
    with (other := Scripted([])).serving() as elsewhere:
        moved = f"HTTP/1.0 307 Moved\r\nLocation: {elsewhere}/v1/models\r\n\r\n".encode()
        with sending("models", [moved]) as url, pytest.raises(NbkitError, match="answered 307"):
            nbkit.load(url, **keyed)
    assert other.seen == []


@pytest.mark.parametrize("echo", [json.dumps({"got": KEY}), json.dumps(KEY).replace("/", "\\/")[:-1], quote(KEY, "")])
def test_a_key_that_comes_back_escaped_is_not_shown(keyed, echo):
    reply = [b"HTTP/1.0 401 No\r\n\r\n", echo.encode()]
    with sending("models", reply) as url, pytest.raises(NbkitError, match=r"\[key\]") as caught:
        nbkit.load(url, **keyed)
    assert "real" not in str(caught.value)


def test_a_proxy_never_reads_a_key(keyed, monkeypatch):
    server, proxy = Scripted([]), Scripted([])
    with server.serving() as url, proxy.serving() as proxy_url:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", proxy_url)
        monkeypatch.setattr(connection, "_is_local", lambda _: False)
        nbkit.load(url, **keyed).close()
        assert (proxy.seen, {key for _, _, key in server.seen}) == ([], {f"Bearer {KEY}"})
        with pytest.raises(NbkitError, match="404"):
            nbkit.load(url)
        assert {key for _, _, key in proxy.seen} == {None}


def test_every_name_of_this_machine_goes_without_a_proxy():
    assert all(map(connection._is_local, ["localhost", "a.localhost", "127.0.0.2", "0.0.0.0", "::1"]))
    assert not any(map(connection._is_local, ["localhost.example", "192.0.2.1"]))


def test_a_second_address_gets_no_key_on_another_host_and_may_hold_no_password(keyed):
    with (server := Scripted([])).serving() as url:
        with pytest.raises(NbkitError, match="404"):
            nbkit.load(
                url, backend="mindie", engine_args={"management_url": url.replace("127.0.0.1", "localhost")}, **keyed
            )
        assert server.seen[-1] == ("/v1/config", None, None)
        with pytest.raises(NbkitError, match="password") as caught:
            nbkit.load(url, backend="mindie", engine_args={"management_url": url.replace("//", "//me:secret@")})
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("start", ["", " http://", "htp://", "http:/", "HTTPS://"])
def test_a_password_in_a_mistyped_address_is_not_repeated(start):
    with pytest.raises(NbkitError, match="password") as caught:
        nbkit.load(f"{start}me:secret@127.0.0.1:1")
    assert "secret" not in str(caught.value)
