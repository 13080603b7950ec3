"""A module for each format. A reader returns passages, and adds a clause to `notes` for whatever it had to leave."""

from gemlet.errors import GemletError

MOST_BYTES = 512 << 20  # of a file
MOST_EXPANDED = 256 << 20  # of the XML in an Office file, or of one stream of a PDF
PRIVATE = "it needed its password"  # a note that sets `Document.private`, and is no warning


class Unread(str):
    """A note that names something which the file shows and the passages lack."""

    __slots__ = ()


class UnreadableError(GemletError):
    """Readers give the words that follow the file's name, such as "is empty"."""


class LockedError(UnreadableError):
    """The password is missing or wrong."""
