"""A stand-in for the Hugging Face hub, on loopback."""

import hashlib
import json
import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote

import pytest
from huggingface_hub import constants, hf_api

from tests.support.servers import in_thread

COMMIT = "c0ffee" + "0" * 34
_ROUTE = re.compile(
    r"/api/models/(?P<listed>[^/?]+/[^/?]+)(?:/(?P<view>revision|tree)/(?P<at>[^/?]+)(?P<under>[^?]*))?(?:\?.*)?"
    r"|/(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<name>.+)"
)


class Hub:
    """`repos` maps a repository to {name: bytes}. One called `org/gated` is gated.

    A status in place of the bytes is a file that is listed but not served, as on some mirrors.
    """

    def __init__(self, repos):
        self.repos = repos
        self.commit = COMMIT
        self.earlier = {}
        self.downloaded = []
        self.requests = []

    def push(self, repo, files):
        self.earlier[repo, self.commit] = self.repos[repo]
        self.repos[repo] = files
        self.commit = hashlib.sha1(self.commit.encode()).hexdigest()

    def serving(self):
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                status, headers, body = hub.answer(self.command, self.path)
                self.send_response(status)
                for name, value in {"Content-Length": len(body), **headers}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                if self.command == "GET":
                    self.wfile.write(body)

            do_HEAD = do_GET

            def log_message(self, *_):
                pass

        return in_thread(Handler)

    def answer(self, method, path):
        self.requests.append(path)
        route = _ROUTE.fullmatch(unquote(path))
        repo = route and (route["listed"] or route["repo"])
        if repo not in self.repos:
            return 401, {"X-Error-Code": "RepoNotFound"}, b"{}"
        revision = route["at"] or route["revision"] or "main"
        commit = self.commit if revision == "main" else revision
        files = self.repos[repo] if commit == self.commit else self.earlier.get((repo, commit))
        if files is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b"{}"
        if route["view"] == "tree":
            names = [name for name in files if f"/{name}".startswith(route["under"])]
            tree = [{"type": "file", "path": name, "size": 1, "oid": "0" * 40} for name in names]
            return 200, {}, json.dumps(tree).encode()
        if (name := route["name"]) is None:
            listing = {"id": repo, "sha": commit, "siblings": [{"rfilename": each} for each in files]}
            return 200, {}, json.dumps(listing).encode()
        if repo == "org/gated":
            return 401, {"X-Error-Code": "GatedRepo"}, b"{}"
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b"{}"
        if isinstance(files[name], int):
            return files[name], {}, b""
        if method == "GET":
            self.downloaded.append(name)
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(files[name]).hexdigest()}, files[name]


@contextmanager
def as_the_hub(repos, cache):
    """A stand-in that this process takes for the hub, with `cache` as its cache."""
    stand_in = Hub(repos)
    with stand_in.serving() as url, pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "ENDPOINT", url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(hf_api.api, "endpoint", url)
        yield stand_in


def files_of(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
