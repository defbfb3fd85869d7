"""A Hugging Face hub on loopback, for the real clients. They read its address as they are imported."""

import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

_FILE = re.compile(r"/(?:datasets/)?(?P<name>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<path>.+)")
_API = re.compile(r"/api/\w+/(?P<name>[^/]+/[^/]+)(?:/(?P<what>[\w-]+)/(?P<revision>[^/]+)(?:/(?P<path>.*))?)?")


class Hub:
    def __init__(self, cache):
        self.cache, self.commits, self.requests = cache, {}, []
        self.status_for = lambda method, path: None  # an error to answer with

    def commit(self, name, files):
        """`files` are bytes by name, or a folder."""
        files = files if isinstance(files, dict) else {path.name: path.read_bytes() for path in files.iterdir()}
        sha = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[name, sha] = self.commits[name, "main"] = sha, files
        return sha

    @property
    def environment(self):
        ours = {"HF_ENDPOINT": self.address, "HF_HOME": str(self.cache), "HF_HUB_DISABLE_TELEMETRY": "1"}
        ours |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_XET": "1", "NO_PROXY": "127.0.0.1"}
        return {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | ours

    def answer(self, method, path, form):
        self.requests.append(path)
        if status := self.status_for(method, path):
            return status, {}, b""
        match = _FILE.fullmatch(path) or _API.fullmatch(path)
        if match is None or (found := self.commits.get((match["name"], match["revision"] or "main"))) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        sha, files = found
        listing = [{"type": "file", "path": name, "size": len(files[name]), "oid": "0" * 40} for name in files]
        if match.re is _FILE and match["path"] in files:
            content = files[match["path"]]
            return 200, {"X-Repo-Commit": sha, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}, content
        if match.re is _FILE or match["path"]:
            return 404, {"X-Repo-Commit": sha, "X-Error-Code": "EntryNotFound"}, b""
        about = {"id": match["name"], "sha": sha, "siblings": [{"rfilename": name} for name in files]}
        asked = [entry for entry in listing if entry["path"] in form.get("paths", ())]
        return 200, {}, json.dumps({"tree": listing, "paths-info": asked}.get(match["what"], about)).encode()


@contextmanager
def serving_hub(cache):
    hub = Hub(cache)

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
            status, headers, body = hub.answer(self.command, unquote(urlsplit(self.path).path), form)
            if status == 200 and (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
                status, body = 206, body[int(wanted[1]) : int(wanted[2] or len(body)) + 1]
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_GET = do_HEAD = do_POST = respond

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hub.address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()
