"""OpenAI's Responses API, without stored state."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from fastapi import APIRouter
from pydantic_core import from_json

from gemlet.api import Reply
from gemlet.chat import thought_markers
from gemlet.server.events import Answer, event, new_id
from gemlet.server.protocols.blocks import Block, BlockWriter, blocks_of
from gemlet.server.protocols.responses_input import ResponsesRequest, flat_name, offered, task_for
from gemlet.server.protocols.shapes import skipped_tools
from gemlet.server.refusals import Json, Refusal
from gemlet.server.service import Served, Service

router = APIRouter()

_STREAMED = {"thought": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


@router.post("/v1/responses")
async def responses(body: ResponsesRequest, service: Served) -> Answer:
    notice = skipped_tools(one.tool.type for one in offered(body) if one.is_hosted)
    return Answer(service, [task_for(body)], _ResponseWriter(service, body), body.stream, notice)


class _ResponseWriter(BlockWriter):
    def __init__(self, service: Service, body: ResponsesRequest) -> None:
        super().__init__(service, body.model)
        self._tools = {flat_name(one.namespace, one.tool.name): one for one in offered(body) if not one.is_hosted}
        self._markers = thought_markers(self.model.tokenizer)
        self._numbers = itertools.count()
        echoed = body.model_dump(include={"instructions", "max_output_tokens", "temperature", "top_p", "metadata"})
        given = body.model_dump(include={"tools", "tool_choice"}, exclude_unset=True)
        self._head = echoed | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": self.created,
            "model": self.name,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "store": False,
            "tools": [tool for tool in given.get("tools") or () if tool["type"] in ("function", "custom", "namespace")],
            "tool_choice": given.get("tool_choice") or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
        }

    def whole(self, replies: Sequence[Reply]) -> Json:
        return self._final(replies[0], blocks_of(replies[0]))

    def opening(self, prompt_tokens: int) -> Iterable[str]:
        yield self._event("created", response=self._head)
        yield from self.keep_alive()

    def keep_alive(self) -> Iterable[str]:
        """An event, since Codex's idle timer does not see comments."""
        yield self._event("in_progress", response=self._head)

    def begin(self, index: int, block: Block) -> Iterable[str]:
        item = self._item(block, "in_progress")
        yield self._event(
            "output_item.added", output_index=index, item=item | ({"content": []} if _part(block) else {})
        )
        if part := _part(block):
            yield self._about(index, block, "content_part.added", part=part)

    def extend(self, index: int, block: Block, text: str) -> Iterable[str]:
        if not self._is_custom(block):
            yield self._about(index, block, f"{_STREAMED[block.kind]}.delta", delta=text)

    def end(self, index: int, block: Block, cut: bool) -> Iterable[str]:
        item = self._item(block, "incomplete" if cut else "completed")
        if self._is_custom(block):
            yield self._about(index, block, "custom_tool_call_input.delta", delta=item["input"])
            yield self._about(index, block, "custom_tool_call_input.done", input=item["input"])
        elif block.kind == "call":
            yield self._about(index, block, "function_call_arguments.done", arguments=block.text, name=item["name"])
        else:
            yield self._about(index, block, f"{_STREAMED[block.kind]}.done", text=block.text)
            yield self._about(index, block, "content_part.done", part=_part(block))
        yield self._event("output_item.done", output_index=index, item=item)

    def ending(self, replies: Sequence[Reply]) -> Iterable[str]:
        yield from self.end_last(replies[0].finish_reason == "length")
        final = self._final(replies[0], self.blocks)
        yield self._event(final["status"], response=final)

    def failure(self, refusal: Refusal) -> Iterable[str]:
        yield _failed(self._head, next(self._numbers), refusal)

    def _event(self, kind: str, **fields: Any) -> str:
        return _numbered(kind, next(self._numbers), **fields)

    def _about(self, index: int, block: Block, kind: str, **fields: Any) -> str:
        if block.kind != "call":
            fields["content_index"] = 0
        if kind.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(kind, output_index=index, item_id=_id(block), **fields)

    def _is_custom(self, block: Block) -> bool:
        return block.kind == "call" and self._tools[block.name].tool.type == "custom"

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": _id(block), "status": status}
        if block.kind == "thought":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        tool, namespace = self._tools[block.name]
        item |= {"call_id": block.call_id, "name": tool.name} | ({"namespace": namespace} if namespace else {})
        if self._is_custom(block):
            arguments = from_json(block.text.strip() or "{}", allow_partial="trailing-strings")
            return item | {"type": "custom_tool_call", "input": arguments.get("input", "")}
        return item | {"type": "function_call", "arguments": block.text}

    def _final(self, reply: Reply, blocks: list[Block]) -> Json:
        cut, usage = reply.finish_reason == "length", reply.usage
        return self._head | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(one, "incomplete" if cut and one is blocks[-1] else "completed") for one in blocks],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens(reply)},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def _reasoning_tokens(self, reply: Reply) -> int:
        """Up to and with the marker that closes the thought."""
        if not reply.reasoning or not self._markers:
            return 0
        closing, ids = self._markers[1], reply.token_ids
        return ids.index(closing) + 1 if closing in ids else len(ids)


def failure_after(first: bytes, last: bytes, refusal: Refusal) -> str:
    """Ends a stream whose writer is gone, from the first and the last run of events that it sent, if any."""
    if not first:
        return _failed({"object": "response", "output": []}, 0, refusal)
    opening, latest = (from_json(events.rpartition(b"\ndata: ")[2]) for events in (first, last))
    return _failed(opening["response"], latest["sequence_number"] + 1, refusal)


def _failed(head: Json, number: int, refusal: Refusal) -> str:
    error = {"code": "server_error" if refusal.status >= 500 else "invalid_prompt", "message": refusal.message}
    return _numbered("failed", number, response=head | {"status": "failed", "error": error})


def _numbered(kind: str, number: int, **fields: Any) -> str:
    return event({"type": f"response.{kind}", "sequence_number": number} | fields, named=True)


def _id(block: Block) -> str:
    return {"thought": "rs_", "text": "msg_", "call": "fc_"}[block.kind] + block.id


def _part(block: Block) -> Json | None:
    if block.kind == "text":
        return {"type": "output_text", "text": block.text, "annotations": []}
    return {"type": "reasoning_text", "text": block.text} if block.kind == "thought" else None
