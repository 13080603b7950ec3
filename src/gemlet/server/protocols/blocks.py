"""A reply as a row of blocks, each a thought, a text or a tool call: the form of Responses and of Messages."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from gemlet.api import Chunk, Reply
from gemlet.server.events import Writer, new_id
from gemlet.server.service import Service


@dataclass
class Block:
    kind: Literal["thought", "text", "call"]
    text: str  # of a call, its arguments
    call_id: str = ""
    name: str = ""

    def __post_init__(self) -> None:
        self.id = new_id("")


def blocks_of(reply: Reply) -> list[Block]:
    words = [block for block in (Block("thought", reply.reasoning), Block("text", reply.text)) if block.text]
    return words + [Block("call", call.arguments, call.id, call.name) for call in reply.tool_calls]


class BlockWriter(Writer):
    """In a stream, only the last of `blocks` is open."""

    def __init__(self, service: Service, asked: str | None) -> None:
        super().__init__(service, asked)
        self.blocks: list[Block] = []

    @abstractmethod
    def begin(self, index: int, block: Block) -> Iterable[str]: ...

    @abstractmethod
    def extend(self, index: int, block: Block, text: str) -> Iterable[str]: ...

    @abstractmethod
    def end(self, index: int, block: Block, cut: bool) -> Iterable[str]: ...

    def chunk(self, index: int, chunk: Chunk) -> Iterable[str]:
        pieces = [piece for piece in (Block("thought", chunk.reasoning), Block("text", chunk.text)) if piece.text]
        pieces += [Block("call", call.arguments, call.id or "", call.name or "") for call in chunk.tool_calls]
        for piece in pieces:
            last = self.blocks[-1] if self.blocks else None
            if not last or last.kind != piece.kind or piece.call_id not in ("", last.call_id):
                yield from self.end_last()
                self.blocks.append(last := Block(piece.kind, "", piece.call_id, piece.name))
                yield from self.begin(len(self.blocks) - 1, last)
            if piece.text:
                last.text += piece.text
                yield from self.extend(len(self.blocks) - 1, last, piece.text)

    def end_last(self, cut: bool = False) -> Iterable[str]:
        return self.end(len(self.blocks) - 1, self.blocks[-1], cut) if self.blocks else ()
