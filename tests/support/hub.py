"""A stand-in for the Hugging Face hub, on loopback."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler

from tests.support.servers import in_thread

COMMIT = "c0ffee" + "0" * 34
_ROUTE = re.compile(r"/api/models/([^/?]+/[^/?]+).*|/([^/]+/[^/]+)/resolve/[^/]+/(.+)")


class Hub:
    """`repos` maps a repository to {name: bytes}. One called `org/gated` is gated."""

    def __init__(self, repos):
        self.repos = repos
        self.downloaded = []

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
        route = _ROUTE.fullmatch(path)
        repo, name = route and (route[1] or route[2]), route and route[3]
        if repo not in self.repos:
            return 401, {"X-Error-Code": "RepoNotFound"}, b"{}"
        files = self.repos[repo]
        if name is None:
            listing = {"id": repo, "sha": COMMIT, "siblings": [{"rfilename": each} for each in files]}
            return 200, {}, json.dumps(listing).encode()
        if repo == "org/gated":
            return 401, {"X-Error-Code": "GatedRepo"}, b"{}"
        if method == "GET":
            self.downloaded.append(name)
        return 200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(files[name]).hexdigest()}, files[name]
