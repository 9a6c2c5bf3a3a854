"""Enough of the Hub's HTTP interface, on loopback, to push a model and load it."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

REPO = r"([^/]+/[^/]+)"


def digest(content):
    return hashlib.sha1(content).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, content, status=200, headers=()):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def commit_of(self, repo):
        return digest(b"".join(self.server.repos[repo].values()))

    def do_POST(self):
        path, body = urlparse(self.path).path, self.rfile.read(int(self.headers["Content-Length"]))
        if path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request['organization']}/{request['name']}"
            self.server.repos.setdefault(repo, {})
            self.reply({"url": f"{self.server.url}/{repo}"})
        elif "/preupload/" in path:
            files = json.loads(body)["files"]
            self.reply(
                {"files": [{"path": file["path"], "shouldIgnore": False, "uploadMode": "regular"} for file in files]}
            )
        elif match := re.fullmatch(f"/api/models/{REPO}/commit/main", path):
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    self.server.repos[match[1]][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del self.server.repos[match[1]][line["value"]["path"]]
            commit = self.commit_of(match[1])
            self.reply({"commitUrl": f"{self.server.url}/{match[1]}/commit/{commit}", "commitOid": commit})
        else:
            self.reply({}, 200 if path == "/api/validate-yaml" else 404)

    def do_GET(self):
        path, repos = unquote(urlparse(self.path).path), self.server.repos
        if (match := re.fullmatch(f"/{REPO}/resolve/[^/]+/(.+)", path)) and match[2] in repos.get(match[1], {}):
            content = repos[match[1]][match[2]]
            self.reply(content, headers={"ETag": f'"{digest(content)}"', "X-Repo-Commit": self.commit_of(match[1])})
        elif (match := re.fullmatch(f"/api/models/{REPO}/tree/[^/]+/?", path)) and match[1] in repos:
            files = repos[match[1]].items()
            self.reply(
                [{"type": "file", "path": name, "size": len(data), "oid": digest(data)} for name, data in files]
            )
        elif (match := re.fullmatch(f"/api/models/{REPO}(/revision/[^/]+)?", path)) and match[1] in repos:
            siblings = [{"rfilename": name} for name in repos[match[1]]]
            self.reply({"id": match[1], "sha": self.commit_of(match[1]), "siblings": siblings, "private": False})
        else:
            self.reply({}, 404, {} if self.server.is_mirror else {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET


@contextmanager
def mock_hub(is_mirror=False):
    """Yield a server with a `url`, and with `repos`: the files of each repository, by name."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.repos = f"http://127.0.0.1:{server.server_port}", {}
        server.is_mirror = is_mirror
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
