"""A small hub on loopback, which serves ``hub/COMMIT`` as ``owner/model`` and counts requests."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from tests.support import run_python

COMMITS = {"main": "a" * 40, "v1": "b" * 40}
_IMPATIENT = "import time; time.sleep = lambda seconds: None\n"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # Connections stay open, as the real hub's do.

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(path)
        for part, (status, code) in self.server.failures.items():
            if part in path:
                return self.answer(status, b"", {"X-Error-Code": code} if code else {})
        if path.startswith("/me/"):
            return self.send_file(self.server.folder / "nothing", COMMITS["main"])
        route = re.fullmatch(r"(?:/api/models)?/owner/model(?:/(\w+)/([^/]+)/?(.*))?", path)
        if route is None:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        kind, revision, name = route.groups()
        commit = COMMITS.get(revision or "main", revision)
        root = self.server.folder / "hub" / commit
        if not root.is_dir():
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if kind == "resolve":
            return self.send_file(root / name, commit)
        content = {"id": "owner/model", "sha": commit}
        if kind == "tree":
            found = (root / name).glob("**/*" if "recursive=true" in self.path.lower() else "*")
            content = [
                {
                    "type": "file" if file.is_file() else "directory",
                    "path": file.relative_to(root).as_posix(),
                    "size": file.stat().st_size,
                    "oid": hashlib.sha1(file.read_bytes() if file.is_file() else b"").hexdigest(),
                }
                for file in found
            ]
        return self.answer(200, json.dumps(content).encode(), {})

    do_HEAD = do_GET

    def do_POST(self):
        """Take uploads to ``me/NAME`` into ``uploads/NAME``, and note what came with them."""
        path = urlsplit(self.path).path
        body = self.rfile.read(int(self.headers["Content-Length"]))
        first, *rest = map(json.loads, body.splitlines())
        address, content = f"http://127.0.0.1:{self.server.server_port}", {}
        if path == "/api/repos/create":
            self.server.posts.append(first | {"token": self.headers["Authorization"]})
            content = {"url": f"{address}/me/{first['name']}"}
        elif "/preupload/" in path:
            fixed = {"uploadMode": "regular", "shouldIgnore": False}
            content = {"files": [{"path": file["path"], **fixed} for file in first["files"]]}
        elif found := re.fullmatch(r"/api/models/me/([\w-]+)/commit/main", path):
            self.server.posts.append(first["value"] | {"query": urlsplit(self.path).query})
            for file in (line["value"] for line in rest):
                place = self.server.folder / "uploads" / found[1] / file["path"]
                place.parent.mkdir(parents=True, exist_ok=True)
                place.write_bytes(base64.b64decode(file["content"]))
            commit = COMMITS["main"]
            content = {"commitUrl": f"{address}/me/{found[1]}/commit/{commit}", "commitOid": commit}
            content["pullRequestUrl"] = f"{address}/me/{found[1]}/discussions/1"
        return self.answer(200, json.dumps(content).encode(), {})

    def send_file(self, file, commit):
        headers = {"X-Repo-Commit": commit}
        if not file.is_file():
            return self.answer(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        body = file.read_bytes()
        headers["ETag"] = f'"{hashlib.sha1(body).hexdigest()}"'
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.answer(206, body[int(span[1]) : int(span[2]) + 1], headers)
        return self.answer(200, body, headers)

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.server.sent += len(body)
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.requests, self.sent = folder, [], 0
        self.posts = []
        self.failures = {}
        """The status and error code for each address that holds a key."""

    def run(self, program, **environment):
        """The client reads its endpoint on import, so it gets a process of its own."""
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.folder / "cache"),
            "HF_HUB_CACHE": str(self.folder / "cache" / "hub"),
            "HF_TOKEN": "hf_dummy",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
        }
        return run_python("-c", _IMPATIENT + program, **settings | environment)


@contextmanager
def serving(folder):
    with Hub(folder) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server
        finally:
            server.shutdown()
