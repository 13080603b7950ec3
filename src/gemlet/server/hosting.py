"""Running the application on a socket until a signal stops it."""

import asyncio
import ipaddress
import socket
from types import FrameType

import uvicorn
from fastapi import FastAPI

from gemlet.errors import GemletError

GRACE_SECONDS = 5  # that running replies get to finish


def bind(host: str, port: int, *, loopback_only: bool) -> socket.socket:
    """Apart from serving, so that a bad address is reported before a model is loaded."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda one: one[0] != socket.AF_INET)
        if loopback_only and not ipaddress.ip_address(address[0]).is_loopback:
            raise GemletError(f"Other machines can reach {host}, so give --api-key, or --no-key to let anyone in.")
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
            timeout_graceful_shutdown=3 * GRACE_SECONDS,
        )
        super().__init__(config)
        self._runner = app.state.service.runner

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, this does not raise the signal again afterwards, so the exit status is 0."""
        self.force_exit, self.should_exit = self.should_exit, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(GRACE_SECONDS, self._runner.stop)
        try:
            await super().shutdown(sockets)
        finally:
            self._runner.stop()
