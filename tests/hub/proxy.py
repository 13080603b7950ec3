"""A proxy on loopback that speaks SOCKS5 or HTTP, whichever the client does, and connects only to loopback."""

import re
import select
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from socketserver import BaseRequestHandler, ThreadingTCPServer


@contextmanager
def proxy(used: list[str]) -> Iterator[str]:
    """Gives its `host:port`, and adds the protocol of each connection to `used`."""

    class Handler(BaseRequestHandler):
        def handle(self) -> None:
            client, first = self.request, self.request.recv(65536)
            if first[0] == 5:
                used.append("socks5")
                client.sendall(b"\5\0")  # no password is needed
                port, first = int.from_bytes(client.recv(512)[-2:]), b""
                client.sendall(b"\5\0\0\1" + bytes(6))  # connected
            else:
                used.append("http")
                port = int(re.search(rb":(\d+)/", first)[1])
            with socket.create_connection(("127.0.0.1", port)) as target:
                target.sendall(first)
                while data := (ready := select.select([client, target], [], [])[0][0]).recv(65536):
                    (target if ready is client else client).sendall(data)

    with ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield f"127.0.0.1:{server.server_address[1]}"
        server.shutdown()
