"""A server on loopback that answers one route with the bytes it is given, and the others as it should."""

import json
import time
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from itertools import chain, repeat

import nbkit
from tests.support.http_stand_ins import chunk
from tests.support.servers import in_thread

OK = b"HTTP/1.0 200 OK\r\n\r\n"
ROUTES = ("models", "chat/completions", "embeddings")


def event(value):
    return f"data: {json.dumps(value)}\n\n".encode()


END = event(chunk(finish="stop"))


@contextmanager
def sending(route, blocks):
    """`blocks` is the whole reply, with its status line. An embedder's first text, "a", gets a usual one."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            usual = {"data": [{"id": "m", "embedding": [1.0] * 4096}]}
            chosen = self.path == f"/v1/{route}" and body.get("input") != ["a"]
            with suppress(OSError):
                for block in blocks if chosen else [OK, json.dumps(usual).encode()]:
                    self.wfile.write(block)

        do_POST = do_GET

    with in_thread(Handler) as url:
        yield url


def ask(route, blocks, timeout=None, **options):
    task = "embed" if route == "embeddings" else "generate"
    with sending(route, blocks) as url, nbkit.load(url, task=task, timeout=timeout) as model:
        return model.embed(["b"]) if route == "embeddings" else model.generate("hi", **options)


def endless(block, start=OK):
    return chain([start], repeat(block * (1 + 2**16 // len(block))))


def slowly(block, start=OK):
    yield start
    while True:
        time.sleep(0.02)
        yield block


def compressed(times):
    """Endless spaces, through gzip this many times."""

    def packed(blocks):
        packer = zlib.compressobj(wbits=31)
        return (packer.compress(block) + packer.flush(zlib.Z_SYNC_FLUSH) for block in blocks)

    blocks = repeat(b" " * 2**24)
    for _ in range(times):
        blocks = packed(blocks)
    return chain([f"HTTP/1.0 200 OK\r\nContent-Encoding: {', '.join(['gzip'] * times)}\r\n\r\n".encode()], blocks)
