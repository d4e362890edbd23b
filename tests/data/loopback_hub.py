"""As much of the hub as `datasets` asks for, on loopback, for one data set."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

NAME = "owner/rows"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.branches, self.fetched = {}, {}, set()

    def push(self, files, branch="main"):
        files = {"README.md": "---\npretty_name: rows\n---\n"} | files
        commit = hashlib.sha1(repr((self.url, files)).encode()).hexdigest()
        self.commits[commit] = {name: text.encode() if isinstance(text, str) else text for name, text in files.items()}
        self.branches[branch] = commit
        return commit


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        pattern = rf"(/api)?/datasets/{NAME}(?:/(revision|tree|resolve|paths-info)/([^/]+)/?(.*))?"
        match = re.fullmatch(pattern, urlsplit(self.path).path)
        if not match:
            return self.reply(b"", 404, {"X-Error-Code": "RepoNotFound"})
        kind, revision, path = match[2], unquote(match[3] or "main"), unquote(match[4] or "")
        commit = self.server.branches.get(revision, revision)
        if (files := self.server.commits.get(commit)) is None:
            return self.reply(b"", 404, {"X-Error-Code": "RevisionNotFound"})
        entries = [
            {"type": "file", "path": name, "size": len(content), "oid": "0" * 40} for name, content in files.items()
        ]
        if kind in (None, "revision"):
            return self.reply({"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]})
        if kind == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            return self.reply([entry for entry in entries if entry["path"] in asked])
        if kind == "tree" and not path:
            return self.reply(entries)
        if kind == "tree" or path not in files:
            return self.reply(b"", 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        content = files[path]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
        if self.command == "GET":
            self.server.fetched.add(path)
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.reply(content[int(span[1]) : int(span[2]) + 1], 206, headers)
        self.reply(content, 200, headers)

    do_HEAD = do_POST = do_GET

    def reply(self, content, status=200, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)


@contextmanager
def serving():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
