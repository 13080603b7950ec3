"""Which replica gets a request. The front has no tokenizer, so it compares prompts by their text, block by block."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, takewhile

from gemlet.server.errors import Json
from gemlet.server.protocols.messages import without_billing

BLOCK = 256  # characters: about a KV page of English
_COMPARED = 4096  # blocks of one prompt
_REMEMBERED = 1 << 16  # blocks for each replica
_BLOCKS_A_REQUEST = 4  # held blocks that outweigh one request in flight
_FULL_LEAD = 8  # the most requests in flight that a held prefix can outweigh

# In the order in which templates put them.
_FIELDS = (
    "system",
    "instructions",
    "tools",
    "messages",
    "input",
    "input_extra",
    "input_prefix",
    "prompt",
    "library",
    "documents",
)
# Clients move these about, or leave them out, as a conversation grows.
_NOT_READ = ("type", "role", "cache_control", "id", "status")
_MEDIA = ("url", "image_url", "data")
_REFERENCE = 4 * BLOCK  # what an image or an uploaded document counts for

Blocks = Sequence[bytes]


def blocks_of(body: Json, scope: str) -> list[bytes]:
    """A digest for each whole block, of all that comes before it too. Scopes share none."""
    text = "".join(piece for name in _FIELDS for piece in _pieces(body.get(name), name))[: _COMPARED * BLOCK]
    digest, blocks = hashlib.blake2b(scope.encode(errors="replace") + b"\0", digest_size=12), []
    for end in range(BLOCK, len(text) + 1, BLOCK):
        digest.update(text[end - BLOCK : end].encode(errors="replace"))
        blocks.append(digest.digest())
    return blocks


def _pieces(value: object, name: str) -> Iterator[str]:
    if isinstance(value, dict):
        for key in sorted(value.keys() - _NOT_READ):
            yield from _pieces(value[key], key)
    elif isinstance(value, list):
        for item in value:
            yield from _pieces(item, name)
    elif isinstance(value, int):  # a token's id
        yield f"{value % 65536:04x}"
    elif isinstance(value, str) and name in (*_MEDIA, "documents"):
        yield hashlib.sha256(value.encode(errors="replace")).hexdigest().ljust(_REFERENCE)
    elif isinstance(value, str):
        yield without_billing(value)


@dataclass(eq=False)
class Target:
    """What the front knows of a replica."""

    load: int = 0  # requests in flight
    turn: int = 0  # when it was last given a prompt
    held: OrderedDict[bytes, None] = field(default_factory=OrderedDict)  # in order of use

    def holds(self, blocks: Blocks) -> int:
        return sum(1 for _ in takewhile(self.held.__contains__, blocks))


class Router:
    def __init__(self) -> None:
        self._turns = count(1)

    def choose(self, targets: Sequence[Target], blocks: Blocks | None) -> int:
        """The least busy, after allowing for what each has read. `blocks` is None for a request with no prompt.

        When the replica that holds a common prefix is busy, the others get that prefix too, and none is favoured.
        """
        held = [target.holds(blocks or ()) for target in targets]
        least = min(held)

        def cost(index: int) -> tuple[float, int]:
            saved = held[index] - least
            # A system prompt before a long text of the user's own is not worth gathering all users for.
            lead = min(saved / _BLOCKS_A_REQUEST, _FULL_LEAD) if 4 * saved >= len(blocks or ()) - least else 0
            return targets[index].load - lead, targets[index].turn

        chosen = min(range(len(targets)), key=cost)
        if blocks is not None:
            self._remember(targets[chosen], blocks)
        return chosen

    def _remember(self, target: Target, blocks: Blocks) -> None:
        target.turn = next(self._turns)
        for block in reversed(blocks):  # so that a prompt is forgotten from its end
            target.held[block] = None
            target.held.move_to_end(block)
        while len(target.held) > _REMEMBERED:
            target.held.popitem(last=False)
