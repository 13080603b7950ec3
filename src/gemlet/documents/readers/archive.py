"""The ZIP container of DOCX and XLSX files."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

from gemlet.documents.readers import MOST_EXPANDED, UnreadableError

_MOST_RATIO = 100  # real documents' XML packs about 10 to 50 times
_SMALL = 16 << 20


@contextmanager
def opened(data: bytes) -> Iterator[ZipFile]:
    """Refuses what would expand hugely, and turns any failure of a parser inside the block into one sentence."""
    try:
        with ZipFile(io.BytesIO(data)) as package:
            parts = package.infolist()
            # `zipfile` gives no more than the size that a part declares.
            size = sum(part.file_size for part in parts)
            pictures = sum(part.file_size for part in parts if "/media/" in part.filename)
            if size - pictures > MOST_EXPANDED or size > max(_SMALL, _MOST_RATIO * len(data)):
                raise UnreadableError(f"expands to {size >> 20:,} MiB, which is over the limit for a file of its size")
            if any(part.flag_bits & 1 or part.compress_type not in (ZIP_STORED, ZIP_DEFLATED) for part in parts):
                raise UnreadableError("is an encrypted or unusual ZIP archive, not a DOCX or XLSX file")
            yield package
    except (UnreadableError, MemoryError, ImportError):
        raise
    except Exception as error:  # ZIP, XML and spreadsheet parsers have no exception in common
        raise UnreadableError("is a damaged or incomplete Office file") from error
