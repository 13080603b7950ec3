"""Ray is only ever run in a network namespace that holds nothing but loopback. This needs Linux, and not root."""

import fcntl
import socket
import struct
import sys

_GET_FLAGS, _SET_FLAGS, _UP = 0x8913, 0x8914, 1


def sealed(*arguments):
    """The command that runs Python so. It must call `raise_loopback`."""
    return ["unshare", "--map-root-user", "--net", sys.executable, *map(str, arguments)]


def is_sealed():
    """True only in a new namespace, where not even loopback is up yet."""
    return not any(_is_up(name) for _, name in socket.if_nameindex())


def raise_loopback():
    assert is_sealed(), "this must be started through `sealed`"
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))


def _is_up(name):
    with socket.socket() as handle:
        flags = fcntl.ioctl(handle, _GET_FLAGS, struct.pack("16sH22x", name.encode(), 0))
    return struct.unpack("16sH22x", flags)[1] & _UP
