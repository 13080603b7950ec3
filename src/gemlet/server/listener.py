"""Running the application on a socket until a signal stops it."""

import asyncio
import ipaddress
import signal
import socket
import time
from types import FrameType

import uvicorn
from fastapi import FastAPI

from gemlet.errors import GemletError

GRACE_SECONDS = 5  # for running replies to finish after SIGTERM; Ctrl-C gives them none
_HANG_UP_SECONDS = 2  # after that, for their errors to reach clients


def bind(host: str, port: int, *, loopback_only: bool) -> socket.socket:
    """This is separate from serving, so that a bad address is reported before a model is loaded."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda one: one[0] != socket.AF_INET)
        if loopback_only and not ipaddress.ip_address(address[0]).is_loopback:
            raise GemletError(
                f"Other machines can reach {host}, so give --api-key (or GEMLET_API_KEY), or --no-key to let all in."
            )
        # asyncio turns off Nagle's delay only on sockets that name their protocol.
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(2048)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or "not a host name"
        raise GemletError(f"Cannot listen on {host!r:.80}, port {port}: {reason}.") from None
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    def __init__(self, app: FastAPI) -> None:
        # There is no access log: a URL can hold a prompt or a key. Idle connections outlast those of clients' pools.
        config = uvicorn.Config(
            app,
            log_level="warning",
            access_log=False,
            server_header=False,
            ws="none",
            timeout_keep_alive=75,
            timeout_graceful_shutdown=4 * GRACE_SECONDS,
        )
        super().__init__(config)
        self._service = app.state.service
        self._interrupted = False

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        super().run(sockets)
        if self._interrupted:
            raise KeyboardInterrupt

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, this does not raise the signal again afterwards, so SIGTERM's exit status is 0."""
        self._interrupted |= sig == signal.SIGINT
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        ending = asyncio.create_task(self._end_replies())
        try:
            await super().shutdown(sockets)
        finally:
            ending.cancel()
            self._service.stop()

    async def _end_replies(self) -> None:
        deadline = time.monotonic() + GRACE_SECONDS
        while not self._interrupted and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
        self._service.stop()
        await asyncio.sleep(_HANG_UP_SECONDS if self._interrupted else 2 * GRACE_SECONDS)
        # Handlers then end as when a client leaves. Cancelling them, as uvicorn would, logs a traceback for each.
        for connection in list(self.server_state.connections):
            connection.transport.abort()
