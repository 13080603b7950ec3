"""E-mail in MIME: the headers that people read, the body, and what is attached."""

import base64
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from email import errors, message_from_bytes
from email.header import decode_header
from email.message import Message
from email.policy import Compat32
from typing import cast

import webencodings

from gemlet.documents.document import Passage
from gemlet.documents.readers import PRIVATE, Unread, UnreadableError, html, plain
from gemlet.documents.readers.lines import clipped
from gemlet.documents.readers.passages import cut
from gemlet.plaintext import EncodingError, decode

MOST_NESTING = 8  # messages inside messages
MOST_ATTACHMENTS = 200
_ICON_BYTES = 8000  # a smaller picture among the text is a logo or an icon
_HEADERS = ("From", "To", "Cc", "Bcc", "Date", "Subject")
_SIGNATURES = ("application/pgp-signature", "application/pkcs7-signature", "application/x-pkcs7-signature")
# A character may be split between neighbours, but `decode_header` costs the square of how many it is given.
_ENCODED_WORDS = re.compile(r"(?:=\?[^?\s]*+\?[bBqQ]\?[^?]*+\?=){1,200}")
_BARE_TAGS = re.compile(rb"(?i)</?(?:html|head|body|div|p|br) ?/?>")  # all that some programs put in an HTML part

ReadFile = Callable[[bytes, str, list[str]], list[Passage]]  # takes an attachment, its name and notes to add to


class _Policy(Compat32):
    """The newer policies parse addresses, which is slow, and fails on much real mail."""

    def header_fetch_parse(self, name: str, value: str) -> str:
        if value.isascii():
            return value
        return decode(value.encode(errors="surrogateescape"), []) or ascii(value)


def read(data: bytes, encoding: str | None, notes: list[str], read_file: ReadFile) -> list[Passage]:
    """`encoding` overrides what the message says of its body."""
    try:
        message = _parsed(data)
        if not message.keys():
            raise UnreadableError("is not an e-mail message, despite its name")
        return _Reader(encoding, read_file).message(message, notes, 0)
    except RecursionError:
        raise UnreadableError("has parts nested too deeply") from None
    except (UnicodeError, TypeError) as error:  # how `email` fails on a malformed parameter
        raise UnreadableError("is a damaged e-mail message") from error


def _parsed(data: bytes) -> Message:
    return message_from_bytes(data.removeprefix(b"\xef\xbb\xbf").lstrip(), policy=_Policy())


class _Reader:
    def __init__(self, encoding: str | None, read_file: ReadFile) -> None:
        self._encoding, self._read_file = encoding, read_file
        self._attachments = 0

    def message(self, message: Message, notes: list[str], depth: int) -> list[Passage]:
        lines = [f"{name}: {_words(value)}" for name in _HEADERS for value in message.get_all(name, [])]
        bodies, attached = [], []
        for part in _shown_parts(message, notes):
            name = _words(part.get_filename() or "")
            is_inline = not name and part.get_content_disposition() != "attachment"
            if is_inline and (part.get_content_type() in ("text/plain", "text/html") or _is_undivided(part)):
                bodies += self._body(part, notes)
            else:
                lines += [f"Attachment: {name}"] if name else []
                attached += self._attachment(part, name, notes, depth)
        return cut(enumerate(lines), lambda *_: "header") + bodies + attached

    def _body(self, part: Message, notes: list[str]) -> list[Passage]:
        data, charset = _contents(part, notes), part.get_content_charset("")
        try:
            text = decode(data, notes, self._encoding) if self._encoding else _text(data, charset, notes)
        except EncodingError as error:
            raise UnreadableError(f"has a body that {error}") from None
        if text is None:
            notes.append(Unread("its body was not read, as it is not text"))
            return []
        if part.get_content_type() == "text/html":
            return html.read(text, notes)
        if str(part.get_param("format")).lower() == "flowed":  # a space before a line's end says that it goes on
            text = re.sub(r"(?<!^--) \n(?:>+ ?| )?", "" if part.get_param("delsp") == "yes" else " ", text, flags=re.M)
        return plain.read_text(text)

    def _attachment(self, part: Message, name: str, notes: list[str], depth: int) -> list[Passage]:
        is_message = part.get_content_type() in ("message/rfc822", "message/global") or name.lower().endswith(".eml")
        where = f"attachment {clipped(name or part.get_content_type(), 120)}"
        where = "forwarded message" if is_message and not name else where
        own: list[str] = []
        self._attachments += 1
        if self._attachments > MOST_ATTACHMENTS:
            _note_once(notes, Unread(f"only the first {MOST_ATTACHMENTS} attachments were read"))
            return []
        try:
            if is_message and depth == MOST_NESTING:
                raise UnreadableError(f"lies inside {MOST_NESTING} other messages")
            if is_message:
                passages = self.message(_enclosed(part, own), own, depth + 1)
            else:
                passages = self._read_file(_contents(part, own), name, own)
        except UnreadableError as error:
            notes.append(Unread(f"its {where} was not read, as it {error}"))
            return []
        notes += (type(note)(f"in its {where}, {note}") for note in own if note != PRIVATE)
        if PRIVATE in own:
            _note_once(notes, PRIVATE)
        # Pages and boxes would be taken for those of the message, which has none.
        return [
            replace(passage, page=None, location=f"{where}, {passage.location}".rstrip(", "), boxes=())
            for passage in passages
        ]


def _note_once(notes: list[str], note: str) -> None:
    if note not in notes:
        notes.append(note)


def _shown_parts(part: Message, notes: list[str]) -> Iterator[Message]:
    """Of alternatives, HTML is taken, since only it shows tables and what is struck out."""
    kind = part.get_content_type()
    if any(isinstance(defect, errors.CloseBoundaryNotFoundDefect) for defect in part.defects):
        _note_once(notes, Unread("it is cut short, so its end is missing"))
    if kind in ("multipart/encrypted", "application/pkcs7-mime", "application/x-pkcs7-mime"):
        notes.append(Unread("its body was not read, as it is encrypted or sealed by a signature"))
    elif kind.startswith("multipart/") and part.is_multipart():
        children = cast("list[Message]", part.get_payload())
        if kind == "multipart/alternative":
            children = sorted(children, key=_richness)[-1:]
        for child in children:
            # The HTML that shows a related picture names it.
            if not (kind == "multipart/related" and child.get_content_maintype() == "image" and child["Content-ID"]):
                yield from _shown_parts(child, notes)
    elif kind not in _SIGNATURES and not _is_icon(part):
        yield part


def _richness(part: Message) -> int:
    if not part.is_multipart() and not _BARE_TAGS.sub(b"", _contents(part, [])).strip():
        return 0
    return 2 if part.is_multipart() else {"text/html": 2, "text/plain": 1}.get(part.get_content_type(), 0)


def _is_icon(part: Message) -> bool:
    is_inline_picture = part.get_content_maintype() == "image" and part.get_content_disposition() != "attachment"
    return is_inline_picture and len(_contents(part, [])) < _ICON_BYTES


def _is_undivided(part: Message) -> bool:
    """It claims to have parts, but their boundary never comes."""
    return part.get_content_maintype() == "multipart"


def _contents(part: Message, notes: list[str]) -> bytes:
    if part.is_multipart():  # a report of delivery, which is blocks of headers
        blocks = cast("list[Message]", part.get_payload())
        return "\n".join(f"{name}: {value}" for block in blocks for name, value in block.items()).encode()
    data = cast("bytes", part.get_payload(decode=True) or b"")
    if any(isinstance(defect, errors.InvalidBase64LengthDefect) for defect in part.defects):
        # It is cut short, and `email` has given it back undecoded.
        letters = re.sub(rb"[^A-Za-z\d+/]", b"", data)
        notes.append(Unread("some of its content is damaged or missing"))
        return base64.b64decode(letters[: len(letters) // 4 * 4])
    return data


def _enclosed(part: Message, notes: list[str]) -> Message:
    if not part.is_multipart():
        return _parsed(_contents(part, notes))
    inner = cast("Message", part.get_payload(0))
    if part.get("Content-Transfer-Encoding", "").strip().lower() == "base64" and not inner.keys():
        inner["Content-Transfer-Encoding"] = "base64"  # against the standard, but some programs do so
        return _parsed(_contents(inner, notes))
    return inner


def _text(data: bytes, charset: str, notes: list[str]) -> str | None:
    """A label is taken as browsers take it, so that GB2312 means GBK. One that does not fit is ignored."""
    if charset not in ("us-ascii", "ascii") and (label := webencodings.lookup(charset)):
        with suppress(EncodingError, LookupError):
            return decode(data, notes, label.codec_info.name)
    return decode(data, notes)


def _words(value: str) -> str:
    """A header's value on one line, with its encoded words decoded."""
    joined = " ".join(value.split()).replace("?= =?", "?==?")  # the space between encoded words is not text
    return " ".join(_ENCODED_WORDS.sub(_decoded_words, joined).split())


def _decoded_words(words: re.Match[str]) -> str:
    try:
        pieces = decode_header(words[0])
    except errors.HeaderParseError:
        return words[0]
    return "".join(
        _text(piece, charset or "", []) or "" if isinstance(piece, bytes) else piece for piece, charset in pieces
    )
