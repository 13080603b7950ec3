"""A hub on loopback that answers as Hugging Face's does: large files are redirected to a second server."""

import hashlib
import json
import re
import threading
from dataclasses import dataclass
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit


@dataclass(frozen=True)
class Request:
    server: str  # "hub" or "storage"
    method: str
    path: str
    range: str | None
    authorization: str | None
    agent: str | None


class MockHub:
    def __init__(self) -> None:
        self.repositories: dict[str, dict[str, bytes]] = {}
        self.gated: set[str] = set()  # these need `token`
        self.token = "hf_right"
        self.answer: tuple[int, bytes] | None = None  # given to every request to the hub
        self.budget: int | None = None  # bytes that the storage will still send
        self.most_per_reply: int | None = None  # the storage drops each connection after this many
        self.ignore_ranges = self.corrupt = False
        self.omitted: set[str] = set()  # headers that are left out of every answer
        self.requests: list[Request] = []
        self.sent = 0  # bytes of large files
        self._sha256 = cache(lambda data: hashlib.sha256(data).hexdigest())
        self._servers = [self._start(name) for name in ("hub", "storage")]
        self.url, self._storage_url = (f"http://127.0.0.1:{server.server_port}" for server in self._servers)

    def close(self) -> None:
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def fetched(self) -> list[str]:
        """The large files that were asked for, in order."""
        return [r.path.split("/", 3)[3] for r in self.requests if (r.server, r.method) == ("storage", "GET")]

    def _start(self, name: str) -> ThreadingHTTPServer:
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def answer(self) -> None:
                given = (self.headers[key] for key in ("Range", "Authorization", "User-Agent"))
                request = Request(name, self.command, unquote(urlsplit(self.path).path), *given)
                hub.requests.append(request)
                status, headers, body = hub._hub(request) if name == "hub" else hub._storage(request)
                self.send_response(status)
                for key, value in ({"Content-Length": len(body)} | headers).items():
                    if key not in hub.omitted:
                        self.send_header(key, str(value))
                self.end_headers()
                if self.command == "GET":
                    self.wfile.write(body)

            do_GET = do_HEAD = answer

            def log_message(self, *arguments) -> None:
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        return server

    def _hub(self, request: Request) -> tuple[int, dict, bytes]:
        if self.answer:
            return self.answer[0], {}, self.answer[1]
        if request.authorization not in (None, f"Bearer {self.token}"):
            return 401, {"X-Error-Message": "Invalid credentials in Authorization header"}, b""
        route = re.fullmatch(r"/(?:api/models/|api/cache/)?([^/]+/[^/]+)(?:/resolve/(\w+)/(.+))?", request.path)
        repository = next((known for known in self.repositories if known.lower() == route[1].lower()), None)
        if repository is None:
            return (404, {"X-Error-Code": "RepoNotFound"}, b"") if request.authorization else (401, {}, b"")
        files, name = self.repositories[repository], route[3]
        commit = hashlib.sha1("".join(file + self._sha256(data) for file, data in files.items()).encode()).hexdigest()
        if name is None:
            listing = {"id": repository, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            return 200, {}, json.dumps(listing).encode()
        if repository in self.gated and not request.authorization:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if route[2] not in (commit, "main") or name not in files:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        data, pinned = files[name], {"X-Repo-Commit": commit}
        if name.endswith((".gguf", ".safetensors")):
            linked = {"X-Linked-Etag": f'"{self._sha256(data)}"', "X-Linked-Size": len(data)}
            return 302, pinned | linked | {"Location": f"{self._storage_url}/{repository}/{quote(name)}"}, b"Found"
        if not request.path.startswith("/api/cache/"):
            return 307, {"Location": "/api/cache" + quote(request.path)}, b"Temporary Redirect"
        return 200, pinned | {"ETag": f'"{hashlib.sha1(data).hexdigest()}"'}, data

    def _storage(self, request: Request) -> tuple[int, dict, bytes]:
        _, owner, repository, name = request.path.split("/", 3)
        status, headers, data = 200, {}, self.repositories[f"{owner}/{repository}"][name]
        if self.corrupt:
            data = data[:-1] + bytes([data[-1] ^ 1])
        if request.range and not self.ignore_ranges:
            asked = re.fullmatch(r"bytes=(\d+)-(\d*)", request.range)
            first, last = int(asked[1]), min(int(asked[2] or len(data)), len(data) - 1)
            if first > last:
                return 416, {}, b""
            status, headers, data = 206, {"Content-Range": f"bytes {first}-{last}/{len(data)}"}, data[first : last + 1]
        body = data[: self.budget][: self.most_per_reply]
        self.sent += len(body)
        if self.budget is not None:
            self.budget -= len(body)
        return status, headers | {"Content-Length": len(data)}, body
