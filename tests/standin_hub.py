"""A Hub on loopback: enough of its API for the real client to upload through LFS and to download."""

import base64
import hashlib
import json
import os
import re
import threading
from collections import defaultdict
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_" + "standin" * 5


class StandinHub:
    def __init__(self):
        self.url = ""
        self.repos = {}
        """The files of each repo, by name."""
        self.private = set()
        self.gated = set()
        """The repos whose files this account may not read."""
        self.gates = {}
        """By repo, how its gate grants access."""
        self.objects = {}
        """LFS contents by SHA-256."""
        self.role = "write"
        self.calls = []
        """The route of each request, in order."""
        self.faults = defaultdict(list)
        """By route, what happens to its next requests: None for nothing, a status or a (status, body) to
        answer with, a function to call in place of answering, or "lost" for work that is done but answered
        with a 502."""

    def environment(self, home):
        """For a process that knows only this Hub, and has an empty cache."""
        others = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
        ours = {"HF_ENDPOINT": self.url, "HF_TOKEN": TOKEN, "HF_HOME": str(home), "NO_PROXY": "127.0.0.1"}
        return others | ours | {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

    def head(self, repo):
        return hashlib.sha1(repr(sorted(self.repos[repo].items())).encode()).hexdigest()

    def whoami(self, body):
        return {"name": "me", "orgs": [{"name": "team"}], "auth": {"accessToken": {"role": self.role}}}

    def create(self, body):
        request = json.loads(body)
        repo = f"{request['organization']}/{request['name']}"
        if repo not in self.repos:
            self.repos[repo] = {".gitattributes": b"*.safetensors filter=lfs\n"}
            if request.get("visibility") == "private":
                self.private.add(repo)
        return {"url": f"{self.url}/{repo}"}

    def validate(self, body):
        return {}

    def preupload(self, body, repo):
        paths = [file["path"] for file in json.loads(body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        return {
            "files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]
        }

    def batch(self, body, repo):
        objects = json.loads(body)["objects"]
        for item in objects:
            if item["oid"] not in self.objects:
                item["actions"] = {"upload": {"href": f"{self.url}/lfs/{item['oid']}?signature=secret"}}
        return {"objects": objects}

    def put(self, body, oid):
        assert hashlib.sha256(body).hexdigest() == oid
        self.objects[oid] = body
        return {}

    def commit(self, body, repo):
        files = dict(self.repos[repo])
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                files[value["path"]] = self.objects[value["oid"]]
            elif line["key"] == "deletedFile":
                del files[value["path"]]
        self.repos[repo] = files
        return {"commitUrl": f"{self.url}/{repo}/commit/{self.head(repo)}", "commitOid": self.head(repo)}

    def xet(self, body, repo):
        return {"casUrl": f"{self.url}/cas", "accessToken": "unused", "exp": 2**32}

    def tree(self, body, repo):
        return [
            {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for name, content in self.repos[repo].items()
        ]

    def info(self, body, repo):
        siblings = [{"rfilename": name} for name in self.repos[repo]]
        access = {"private": repo in self.private, "gated": self.gates.get(repo, False)}
        return {"id": repo, "sha": self.head(repo), "siblings": siblings, **access}

    def settings(self, body, repo):
        self.gates[repo] = json.loads(body)["gated"]
        return {}

    def resolve(self, body, repo, name):
        return self.repos[repo][name]


_REPO = r"(?P<repo>[^/]+/[^/]+)"
_ROUTES = {
    "whoami": r"/api/whoami-v2",
    "create": r"/api/repos/create",
    "validate": r"/api/validate-yaml",
    "preupload": rf"/api/models/{_REPO}/preupload/\w+",
    "batch": rf"/{_REPO}\.git/info/lfs/objects/batch",
    "put": r"/lfs/(?P<oid>\w+)",
    "commit": rf"/api/models/{_REPO}/commit/\w+",
    "xet": rf"/api/models/{_REPO}/xet-write-token/\w+",
    "cas": r"/cas/.*",
    "tree": rf"/api/models/{_REPO}/tree/\w+",
    "settings": rf"/api/models/{_REPO}/settings",
    "info": rf"/api/models/{_REPO}(/revision/\w+)?",
    "resolve": rf"/{_REPO}/resolve/\w+/(?P<name>.+)",
}


class _Handler(BaseHTTPRequestHandler):
    def send(self, status, content, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        if not isinstance(content, bytes):
            self.send_header("Content-Type", "application/json")
        self.end_headers()
        if self.command != "HEAD":
            with suppress(ConnectionError):
                self.wfile.write(body)

    def respond(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        found = [
            (route, match) for route, pattern in _ROUTES.items() if (match := re.fullmatch(pattern, path))
        ]
        if not found:
            return self.send(404, {"error": "No such route"})
        route, arguments = found[0][0], found[0][1].groupdict()
        hub.calls.append(route)
        fault = hub.faults[route].pop(0) if hub.faults[route] else None
        if callable(fault):
            return fault()
        if isinstance(fault, int):
            return self.send(fault, b"<html>Something went wrong</html>")
        if isinstance(fault, tuple):
            return self.send(*fault)
        given = self.headers.get("Authorization")
        if route in ("whoami", "create", "preupload", "batch", "commit") and given != f"Bearer {TOKEN}":
            return self.send(401, {"error": f"Invalid credentials: {given}"})
        if "repo" in arguments and arguments["repo"] not in hub.repos:
            return self.send(404, {"error": "Repository not found"}, X_Error_Code="RepoNotFound")
        if route == "resolve" and arguments["repo"] in hub.gated:
            return self.send(403, {"error": "Access is restricted"}, X_Error_Code="GatedRepo")
        try:
            answer = getattr(hub, route)(body, **arguments)
        except KeyError:
            return self.send(404, {"error": "Entry not found"}, X_Error_Code="EntryNotFound")
        if route == "resolve":
            tag = f'"{hashlib.sha256(answer).hexdigest()}"'
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                return self.send(206, answer[int(span[1]) : int(span[2]) + 1])
            return self.send(200, answer, ETag=tag, X_Repo_Commit=hub.head(arguments["repo"]))
        return self.send(502, b"") if fault == "lost" else self.send(200, answer)

    do_GET = do_HEAD = do_POST = do_PUT = respond

    def log_message(self, *arguments):
        pass


@contextmanager
def standin_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub = StandinHub()
        server.hub.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server.hub
        finally:
            server.shutdown()
            thread.join()
