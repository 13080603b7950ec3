"""A repository on the hub, over HTTP, with one sentence for each way in which the hub says no.

huggingface_hub supplies only the token. Its own downloads start again from zero after a process ends, retry an
unreachable hub at length, and cannot read part of a file.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import quote

import httpx2

from gemlet.errors import HubError
from gemlet.formats.files import one_line
from gemlet.hub.shelf import Version, is_plain_name

_CONNECT_SECONDS, _LISTING_SECONDS, _READ_SECONDS = 10, 20, 30
_REDIRECTS = 10


@dataclass(frozen=True)
class RemoteFile:
    name: str
    version: Version
    sha256: str  # empty if the hub does not give it


@contextmanager
def connect(name: str) -> Iterator["Repository"]:
    from huggingface_hub import get_token

    headers = {"User-Agent": "gemlet", "Accept-Encoding": "identity"}
    if token := get_token():
        if not (token.isascii() and token.isprintable()):
            raise HubError("HF_TOKEN has characters that no token has; copy it again.")
        # The client drops this when it is redirected to another host.
        headers["Authorization"] = f"Bearer {token}"
    given = os.environ.get("HF_HUB_DOWNLOAD_TIMEOUT", "")
    seconds = (int(given) if re.fullmatch(r"[0-9]{1,6}", given) else 0) or _READ_SECONDS
    try:
        client = httpx2.Client(
            headers=headers, follow_redirects=True, timeout=httpx2.Timeout(seconds, connect=_CONNECT_SECONDS)
        )
    except (ImportError, OSError, ValueError, httpx2.InvalidURL) as error:
        raise HubError(f"The proxy or certificate settings cannot be used ({one_line(error)}).") from None
    with client:
        yield Repository(client, name, min(seconds, _LISTING_SECONDS))


class Repository:
    """Pinned to the commit that was listed, so that all of a model's files belong together."""

    def __init__(self, client: httpx2.Client, name: str, listing_seconds: float) -> None:
        self.name, self._client = name, client
        self._endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        if not re.match(r"https?://[^\s/]", self._endpoint):
            raise HubError("HF_ENDPOINT must be an address that starts with https:// or http://.")
        with self._reaching():
            timeout = httpx2.Timeout(listing_seconds, connect=_CONNECT_SECONDS)
            response = self._checked(client.get(f"{self._endpoint}/api/models/{name}", timeout=timeout))
        try:
            listing = response.json()
            self.names: list[str] = [f["rfilename"] for f in listing["siblings"] if is_plain_name(f["rfilename"])]
            self._commit = quote(listing.get("sha") or "main", safe="")
        except (KeyError, RecursionError, TypeError, ValueError):
            raise HubError(f"{self._site} did not answer with a list of the files of {name}.") from None

    def describe(self, name: str) -> RemoteFile:
        """For a large file the hub's redirect has the size and checksum, and the storage behind it has neither."""
        with self._reaching():
            request = self._client.build_request("HEAD", self._url(name))
            for _ in range(_REDIRECTS):
                response = self._checked(self._client.send(request, follow_redirects=False), name)
                if "X-Linked-Size" in response.headers or not response.next_request:
                    break
                request = response.next_request
        headers = response.headers
        size = headers.get("X-Linked-Size") or ("" if response.is_redirect else headers.get("Content-Length", ""))
        if not re.fullmatch(r"[0-9]{1,18}", size):
            raise HubError(f"{self._site} did not give the size of {name} in {self.name}.")
        linked = headers.get("X-Linked-Etag", "").strip('"')
        sha256 = linked if "X-Linked-Size" in headers and re.fullmatch(r"[0-9a-f]{64}", linked) else ""
        tag = linked or headers.get("ETag", "").removeprefix("W/").strip('"') or self._commit
        return RemoteFile(name, Version(tag, int(size)), sha256)

    def stream(self, file: RemoteFile, start: int, end: int) -> Iterator[bytes]:
        """Bytes [start, end), never more. A connection that breaks is a HubError, as is one that ends early."""
        whole = (start, end) == (0, file.version.size)
        headers = {} if whole else {"Range": f"bytes={start}-{end - 1}"}
        with self._reaching(), self._client.stream("GET", self._url(file.name), headers=headers) as response:
            self._checked(response, file.name)
            # A server may ignore the range and send everything.
            ranged = re.match(r"bytes ([0-9]{1,18})-", response.headers.get("Content-Range", ""))
            at = int(ranged[1]) if ranged and response.status_code == httpx2.codes.PARTIAL_CONTENT else 0
            for chunk in response.iter_bytes() if at <= start else ():
                if part := chunk[max(start - at, 0) : end - at]:
                    yield part
                if (at := at + len(chunk)) >= end:
                    return
        raise HubError(f"{self._site} sent only part of {file.name}.")

    def read(self, file: RemoteFile, start: int, end: int) -> bytes:
        return b"".join(self.stream(file, start, end)) if start < end else b""

    @property
    def _site(self) -> str:
        """Without any password that the address holds."""
        return "The hub at " + self._endpoint.split("/")[2].rpartition("@")[2]

    def _url(self, name: str) -> str:
        return f"{self._endpoint}/{self.name}/resolve/{self._commit}/{quote(name)}"

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
            raise HubError(
                f"{self._site} cannot be reached for {self.name} ({one_line(error)}); "
                "check the connection, or set HF_ENDPOINT to a mirror."
            ) from None

    def _checked(self, response: httpx2.Response, file: str = "") -> httpx2.Response:
        status, code = response.status_code, response.headers.get("X-Error-Code")
        has_token = "Authorization" in self._client.headers
        if not response.is_error:
            return response
        if code == "GatedRepo":
            then = "with the account that your token belongs to" if has_token else "and set HF_TOKEN to your token"
            raise HubError(f"{self.name} is gated: accept its terms at https://huggingface.co/{self.name} {then}.")
        if status == 401 and has_token and code != "RepoNotFound":
            raise HubError(f"{self._site} did not accept your token for {self.name}; check HF_TOKEN.")
        if status == 404 and file:
            raise HubError(f"{self._site} has no file {file} in {self.name}.")
        # The hub answers 401 for a repository that does not exist, so as not to reveal the private ones.
        if status in (401, 404):
            raise HubError(
                f"{self._site} has no repository {self.name}, and there is no such folder here; "
                "check the name, or set HF_TOKEN if it is private."
            )
        advice = "; try again later" if status == 429 or status >= 500 else "; check HF_TOKEN and HF_ENDPOINT"
        phrase = httpx2.codes.get_reason_phrase(status)
        raise HubError(f"{self._site} refused {self.name} ({f'HTTP {status} {phrase}'.strip()}){advice}.")
