"""Servers on loopback that answer as they are told, or that pass requests on to a real llama-server."""

import json
import ssl
import threading
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler

import httpx
import numpy as np
import trustme

from tests.support.servers import in_thread


def chunk(text="", finish=None, logprobs=None, **delta):
    return {"choices": [{"delta": {"content": text, **delta}, "finish_reason": finish, "logprobs": logprobs}]}


class StandIn:
    """`answer` returns (status, a dict for JSON or an iterable of events). `seen` records each request."""

    tls = None

    def __init__(self):
        self.seen = []

    def answer(self, method, path, body, handler):
        raise NotImplementedError

    def serving(self):
        owner = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
                owner.seen.append((self.path, body, self.headers.get("Authorization")))
                status, reply = owner.answer(self.command, self.path, body, self)
                self.send_response(status)
                self.send_header("Retry-After", "0")
                self.end_headers()
                with suppress(OSError):
                    if isinstance(reply, dict):
                        self.wfile.write(json.dumps(reply, indent=1).encode())
                        return
                    for event in reply:
                        text = event if isinstance(event, str) else f"data: {json.dumps(event, ensure_ascii=False)}"
                        self.wfile.write(f"{text}\n\n".encode())

            do_POST = do_GET

            def log_message(self, *_):
                pass

        return in_thread(Handler, self.tls)


class Scripted(StandIn):
    """Gives each reply in turn, and then the last one again. `STALL` in a reply waits for the client to hang up."""

    STALL = object()

    def __init__(self, *replies, models=("m",)):
        super().__init__()
        self.replies, self.models = list(replies), models
        self.stalled, self.hung_up = threading.Event(), threading.Event()

    @property
    def bodies(self):
        return [body for _, body, _ in self.seen if body]

    def answer(self, method, path, body, handler):
        if method == "GET":
            return (200, {"data": [{"id": name} for name in self.models]}) if path == "/v1/models" else (404, {})
        reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        if reply is self.STALL:  # before even the headers
            self._stall(handler)
            return 500, {}
        if isinstance(reply, tuple):
            return reply
        return 200, (self._stall(handler) if event is self.STALL else event for event in reply)

    def _stall(self, handler):
        self.stalled.set()
        handler.connection.settimeout(30)
        with suppress(ConnectionError):
            handler.connection.recv(1)
        self.hung_up.set()
        return ""


class Relay(StandIn):
    """A server of no known kind: only the OpenAI routes of a real llama-server, without its own defaults."""

    def __init__(self, upstream):
        super().__init__()
        self.upstream = upstream

    def answer(self, method, path, body, handler):
        if path == "/v1/models":
            return 200, {"data": [{"id": "smol"}]}
        return self.relayed(path, {"top_k": 0, "min_p": 0, **body}) if path.endswith("completions") else (404, {})

    def relayed(self, path, body):
        samplers = ["penalties", "temperature", "top_k", "top_p"]
        client = httpx.Client(trust_env=False, timeout=120)
        response = client.send(
            client.build_request("POST", self.upstream + path, json={**body, "samplers": samplers}), stream=True
        )
        if response.is_error:
            return response.status_code, json.loads(response.read())

        def events():
            with closing(client):
                yield from (json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data: {"))

        return 200, events()


class MindIE(Relay):
    """MindIE 3.0's routes, limits and reply shapes, as its source has them, over mutual TLS."""

    def __init__(self, upstream, folder):
        super().__init__(upstream)
        authority = trustme.CA()
        self.tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.tls.verify_mode = ssl.CERT_REQUIRED
        authority.issue_cert("127.0.0.1").configure_cert(self.tls)
        authority.configure_trust(self.tls)
        client = authority.issue_cert("client.example.invalid")
        blobs = {"ca_cert": authority.cert_pem, "cert": client.cert_chain_pems[0], "cert_key": client.private_key_pem}
        self.files = {name: folder / f"{name}.pem" for name in blobs}
        for name, blob in blobs.items():
            blob.write_to_path(self.files[name])

    @contextmanager
    def both_ports(self):
        with self.serving() as url, self.serving() as management_url:
            self.management_port = int(management_url.rpartition(":")[2])
            yield url, management_url

    def answer(self, method, path, body, handler):
        if handler.server.server_port == self.management_port:
            figures = {"TTFT": "41", "TBT": "9", "waitingInferRequestNum": "0", "remainBlocks": ""}
            result = [
                {"metric": [{"__name__": name, "job": "node"}], "value": value} for name, value in figures.items()
            ]
            routes = {"/v1/config": {"maxSeqLen": 512}, "/metrics-json": {"resultType": "vector", "result": result}}
            return (200, routes[path]) if path in routes else (404, {})
        if path == "/v1/models":
            return 200, {"object": "list", "data": [{"id": "smol", "owned_by": "MindIE Server"}]}
        if path == "/v1/tokenizer":
            tokens = httpx.post(f"{self.upstream}/tokenize", json={"content": body["inputs"]}, trust_env=False).json()
            return 200, {"token_number": len(tokens["tokens"]), "tokens": []}
        if path not in ("/v1/chat/completions", "/v1/completions"):
            return 404, {}
        chat = "chat" in path
        if (
            body["top_k"] == 0
            or body["top_p"] <= 0
            or body.get("top_logprobs" if chat else "logprobs", 0) > (20 if chat else 5)
        ):
            return 422, {"error": "Parameter out of range", "error_type": "validation"}
        status, events = self.relayed(path, {**body, "repeat_penalty": body["repetition_penalty"], "min_p": 0})
        return status, events if isinstance(events, dict) else self._reshaped(events, chat)

    def _reshaped(self, events, chat):
        for event in events:
            event.pop("timings", None)
            for choice in event["choices"]:
                entries = (choice.get("logprobs") or {}).get("content", [])
                for each in [*entries, *(other for entry in entries for other in entry["top_logprobs"])]:
                    del each["id"]
                if entries and not chat:
                    choice["logprobs"] = {
                        "tokens": [entry["token"] for entry in entries],
                        "token_logprobs": [entry["logprob"] for entry in entries],
                        "top_logprobs": [
                            {t["token"]: t["logprob"] for t in entry["top_logprobs"]} for entry in entries
                        ],
                    }
            yield event
        yield "data: [DONE]"


class Proxy(StandIn):
    """Passes everything on to a real server, but for `hidden` routes. `alter(route, value)` edits each JSON value."""

    def __init__(self, upstream, hidden=(), alter=lambda route, value: None):
        super().__init__()
        self.upstream, self.hidden, self.alter = upstream, hidden, alter

    def answer(self, method, path, body, handler):
        if (route := path.partition("?")[0]) in self.hidden:
            return 404, {}
        response = httpx.request(method, self.upstream + path, json=body, trust_env=False, timeout=120)
        lines = [line.removeprefix("data: ") for line in response.text.split("\n")]
        values = [json.loads(line) for line in lines if line.startswith("{")]
        for value in values:
            self.alter(route, value)
        return response.status_code, [json.dumps(value) for value in values]


class Sampling(StandIn):
    """A model that always has these `LOGITS`, whose logprobs come `after` the named stages of its sampler.

    It also has vLLM's tokenizer routes, in which a token is a character.
    """

    LOGITS = {"a": 3.0, "b": 2.5, "c": 1.0, "d": 0.5, "e": 0.0, "f": -1.0}  # noqa: RUF012

    def __init__(self, owner, *after):
        super().__init__()
        self.owner, self.after = owner, after

    def answer(self, method, path, body, handler):
        if path == "/v1/models":
            return 200, {"data": [{"id": "m", "owned_by": self.owner, "max_model_len": 512}]}
        if path == "/tokenize":
            return 200, {"tokens": list(map(ord, body.get("prompt", "chat")))}
        if path == "/detokenize":
            return 200, {"prompt": "".join(map(chr, body["tokens"]))}
        if "prompt_logprobs" in body:
            row = {ord(text): {"logprob": value} for text, value in self._numbers({"temperature": 1}).items()}
            return 200, {"choices": [{"prompt_logprobs": [None] + [row] * (len(body["prompt"]) - 1)}]}
        name = (lambda text: f"token_id:{ord(text)}") if body.get("return_tokens_as_token_ids") else str
        top = [{"token": name(text), "logprob": value} for text, value in self._numbers(body).items()]
        logprobs = {"content": [{**top[0], "top_logprobs": top[:5]}]} if body.get("logprobs") else None
        return 200, [chunk("a", "length", logprobs)]

    def _numbers(self, body):
        logits = np.array(list(self.LOGITS.values()))
        if "penalty" in self.after:
            logits[0] -= body.get("presence_penalty", 0) + body.get("repetition_penalty", 1.1) - 1
        if "constraint" in self.after and body.keys() & {"response_format", "structured_outputs"}:
            logits[2:] = -np.inf
        if "temperature" in self.after and body["temperature"]:
            logits /= body["temperature"]
        if "top_p" in self.after:
            shares = np.exp(logits) / np.exp(logits).sum()
            logits[shares.cumsum() - shares > body.get("top_p", 1)] = -np.inf
        if "greedy" in self.after and not body["temperature"]:
            logits[1:] = -np.inf
        if "no softmax" not in self.after:
            logits -= np.log(np.exp(logits).sum())
        return dict(zip(self.LOGITS, logits.clip(-9999).tolist(), strict=True))
