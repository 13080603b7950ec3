"""Finds places in a vocabulary for new terms."""

import re
import warnings
from collections import Counter
from collections.abc import Sequence

from gemlet.errors import CheckpointError, GemletError, join_some
from gemlet.formats import Checkpoint
from gemlet.formats.files import quoted
from gemlet.tokenizer.loader import read_vocabulary
from gemlet.tokenizer.stages import SPACE
from gemlet.tokenizer.tokenizer import check_text
from gemlet.tokenizer.vocabulary import reserved_tokens, term_fault

# Where one term may run into another in real text: anywhere inside it but between two Latin letters.
_CUT = re.compile(r"(?<=.)(?=.)(?!(?<=[A-Za-z])[A-Za-z])")


def place_terms(checkpoint: Checkpoint, terms: Sequence[str]) -> dict[int, str]:
    """A reserved token's id for each term, without the white space round it. Warns of those that need none."""
    stripped = [check_text(term).strip() for term in terms]
    if not stripped:
        return {}
    if (vocabulary := read_vocabulary(checkpoint)) is None:
        raise CheckpointError(f"{checkpoint.path} has no tokenizer to add terms to.")
    for term, count in Counter(stripped).items():
        if fault := term_fault(term, vocabulary) or (count > 1 and f"is given {count} times"):
            raise GemletError(f"The term {quoted(term)} {fault}.")

    known = set(vocabulary.names)
    # Text mostly has a word after a space, and a term would take the place of that well-trained token.
    present = [term for term in stripped if not known.isdisjoint((_name(term), _name(" " + term)))]
    new = [term for term in stripped if term not in present]
    # From the end: Gemma's variants give meanings to the first ones, some without renaming them.
    free = sorted(reserved_tokens(vocabulary, checkpoint), reverse=True)
    if len(new) > len(free):
        room = f"only {len(free):,}" if free else "no"
        raise GemletError(f"{checkpoint.path} reserves {room} unused tokens, but the terms need {len(new):,}.")
    if present:
        warnings.warn(f"Terms that are already one token were left out: {_some(present)}.", stacklevel=2)
    if inner := [term for term in new if _name(term) in vocabulary.names.data]:
        warnings.warn(f"Terms also match inside words, and these will split tokens: {_some(inner)}.", stacklevel=2)
    if rivals := _overlapping(new):
        message = f"Where the next term overlaps the end of these, llama.cpp prefers that one: {_some(rivals)}."
        warnings.warn(message, stacklevel=2)
    return dict(zip(free, new, strict=False))


def _overlapping(terms: list[str]) -> list[str]:
    """Those that end as another, no shorter, begins. gemlet and transformers take the earlier; llama.cpp the longer."""
    beginning: dict[str, list[str]] = {}
    for term in sorted(terms, key=_size, reverse=True):
        for cut in _CUT.finditer(term):
            beginning.setdefault(term[: cut.start()], []).append(term)

    def yields(term: str) -> bool:
        longest = (other for cut in _CUT.finditer(term) for other in beginning.get(term[cut.start() :], [])[:2])
        return any(other != term and _size(other) >= _size(term) for other in longest)

    return list(filter(yields, terms))


def _size(term: str) -> int:
    return len(term.encode())


def _name(term: str) -> bytes:
    return term.replace(" ", SPACE).encode()


def _some(terms: list[str]) -> str:
    return join_some(map(quoted, terms), 5)
