"""A repository on the hub, through huggingface_hub, with one sentence for each way in which the hub says no."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

import httpx2
import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
from socksio import SOCKSError

from gemlet.errors import HubError, UnreachableError
from gemlet.formats.files import one_line
from gemlet.hub.selection import is_plain_name
from gemlet.hub.store import Version, cache_folder, shared_cache
from gemlet.storage import write_atomically

_CONNECT_SECONDS, _LISTING_SECONDS, _READ_SECONDS = 10, 20, 30

# Before each further try. A try that brings new bytes starts the list again.
_PAUSE_SECONDS = (0.2, 1, 3)


@dataclass(frozen=True)
class RemoteFile:
    name: str
    version: Version

    @property
    def sha256(self) -> str:
        """The tag of a file of weights is its checksum. Empty for other files, and on mirrors with other tags."""
        is_weights = self.name.lower().endswith((".gguf", ".safetensors"))
        return self.version.tag if is_weights and re.fullmatch(r"[0-9a-f]{64}", self.version.tag) else ""


class Repository:
    """Pinned to the commit that was listed, so that all of a model's files belong together."""

    def __init__(self, name: str) -> None:
        # Otherwise every request names the user's tools. The library reads its variable only when it is imported.
        constants.HF_HUB_DISABLE_TELEMETRY = True
        self.name = name
        self._endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        if not re.match(r"https?://[^\s/]", self._endpoint):
            raise HubError("HF_ENDPOINT must be an address that starts with https:// or http://.")
        self._site = "The hub at " + self._endpoint.split("/")[2].rpartition("@")[2]  # without any password
        try:
            hf.get_session()
        except (OSError, ValueError, httpx2.InvalidURL) as error:
            hint = "; write socks5:// for socks://" if "socks://" in str(error) else ""
            raise HubError(f"The proxy or certificate settings cannot be used ({one_line(error)}){hint}.") from None
        self._headers = build_hf_headers(library_name="gemlet", headers={"Accept-Encoding": "identity"})
        if not re.fullmatch(r"[ -~]*", self._headers.get("authorization", "")):
            raise HubError("HF_TOKEN has characters that no token has; copy it again.")
        seconds = int(os.environ.get("HF_HUB_DOWNLOAD_TIMEOUT", 0)) or _READ_SECONDS
        self._timeout = httpx2.Timeout(seconds, connect=_CONNECT_SECONDS)
        # The library asks for a number, but hands it to httpx2 as it is.
        self._listing_timeout = cast(float, httpx2.Timeout(min(seconds, _LISTING_SECONDS), connect=_CONNECT_SECONDS))

        api = hf.HfApi(self._endpoint, headers=self._headers)
        try:
            with self._explained():
                info = api.model_info(name, timeout=self._listing_timeout, files_metadata=True)
            self._sizes = {file.rfilename: file.size for file in info.siblings or () if is_plain_name(file.rfilename)}
            self.names, self.commit = list(self._sizes), str(info.sha)
            if not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", self.commit):
                raise ValueError(self.commit)
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
            raise HubError(f"{self._site} did not answer with a list of the files of {name}.") from None

    def describe(self, name: str) -> RemoteFile:
        with self._explained(name):
            found = hf.get_hf_file_metadata(self._url(name), timeout=self._listing_timeout, headers=self._headers)
        if not (found.etag and is_plain_name(found.etag) and "/" not in found.etag):
            raise HubError(f"{self._site} did not give the version (ETag) of {name} in {self.name}.")
        return RemoteFile(name, Version(found.etag, found.size or self._sizes.get(name)))

    def read(self, file: RemoteFile, start: int, end: int | None) -> Iterator[bytes]:
        """Bytes [start, end), through as many connections as it takes. A file of unknown size may end sooner."""
        pauses = iter(_PAUSE_SECONDS)
        while start != end:
            try:
                for chunk in self.stream(file, start, end):
                    start, pauses = start + len(chunk), iter(_PAUSE_SECONDS)
                    yield chunk
                return
            except HubError:
                if (pause := next(pauses, None)) is None:
                    raise
                time.sleep(pause)

    def stream(self, file: RemoteFile, start: int, end: int | None) -> Iterator[bytes]:
        """What one connection brings of bytes [start, end). A redirect to another host goes without the token."""
        headers = dict(self._headers)
        if (start, end) != (0, file.version.size):
            headers["Range"] = f"bytes={start}-{'' if end is None else end - 1}"
        request = hf.get_session().stream("GET", self._url(file.name), headers=headers, timeout=self._timeout)
        with self._explained(file.name), request as response:
            if response.status_code != httpx2.codes.RANGE_NOT_SATISFIABLE:
                hf_raise_for_status(response)
                # A mirror may ignore the range and send everything, or honour it without a Content-Range.
                position = start if response.status_code == httpx2.codes.PARTIAL_CONTENT else 0
                for chunk in response.iter_bytes():
                    if part := chunk[max(start - position, 0) : None if end is None else end - position]:
                        yield part
                    position += len(chunk)
                    if end is not None and position >= end:
                        return
        if file.version.size is not None:
            raise HubError(f"{self._site} sent only part of {file.name}.")

    def add_to_snapshot(self, spelling: str, names: list[str]) -> None:
        """Make files whose blobs are in the shared cache known to other programs, as those of the main branch."""
        for name in names:
            with self._explained(name):
                hf.hf_hub_download(
                    spelling, name, revision=self.commit, cache_dir=shared_cache(), endpoint=self._endpoint
                )
        # The library does this only when it is asked for the branch, which may have moved since the listing.
        write_atomically(cache_folder(spelling) / "refs/main", self.commit.encode(), private=False)

    def _url(self, name: str) -> str:
        return hf.hf_hub_url(self.name, name, revision=self.commit, endpoint=self._endpoint)

    @contextmanager
    def _explained(self, file: str = "") -> Iterator[None]:
        try:
            yield
        except errors.HfHubHTTPError as error:
            raise HubError(self._refusal(error, file)) from None
        except errors.HFValidationError:
            raise HubError(f"No repository on the hub can be called {self.name}; check the name.") from None
        except (httpx2.HTTPError, httpx2.InvalidURL, errors.LocalEntryNotFoundError, SOCKSError, UnicodeError) as error:
            raise UnreachableError(
                f"{self._site} cannot be reached for {self.name} ({one_line(error)}); "
                "check the connection, or set HF_ENDPOINT to a mirror."
            ) from None

    def _refusal(self, error: errors.HfHubHTTPError, file: str) -> str:
        status, has_token = error.response.status_code, "authorization" in self._headers
        if isinstance(error, errors.GatedRepoError):
            then = "with the account that your token belongs to" if has_token else "and set HF_TOKEN to your token"
            return f"{self.name} is gated: accept its terms at https://huggingface.co/{self.name} {then}."
        if status == 401 and has_token and not isinstance(error, errors.RepositoryNotFoundError):
            return f"{self._site} did not accept your token for {self.name}; check HF_TOKEN."
        if status == 404 and file:
            return f"{self._site} has no file {file} in {self.name}."
        # The hub answers 401 for a repository that does not exist, so as not to reveal the private ones.
        if status in (401, 404):
            return (
                f"{self._site} has no repository {self.name}, and there is no such folder here; "
                "check the name, or set HF_TOKEN if it is private."
            )
        advice = "try again later" if status == 429 or status >= 500 else "check HF_TOKEN and HF_ENDPOINT"
        reason = f"HTTP {status} {httpx2.codes.get_reason_phrase(status)}".strip()
        return f"{self._site} refused {self.name} ({reason}); {advice}."
