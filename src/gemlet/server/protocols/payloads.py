"""The parts of requests that several protocols share, and builders of the messages and tools in a `Task`."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from gemlet.api import Reply
from gemlet.grammar.values import closed
from gemlet.server import request_log
from gemlet.server.errors import ApiError, Json
from gemlet.server.settings import MOST_CHOICES

_UNLIMITED = (-1, -2)  # to llama-server, "no limit" and "until the context is full"


class Payload(BaseModel):
    """JSON from a client. Unknown fields are ignored, since clients send many that only a hosted service can use."""

    model_config = ConfigDict(allow_inf_nan=False)


class SamplingOptions(Payload):
    """Options that have the same name in `Model`, which checks their ranges."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    ignore_eos: bool | None = None
    regex: str | None = None
    choices: list[str] | None = None
    grammar: str | None = None

    def sampling(self) -> Json:
        """llama-server's and vLLM's clients write -1, or an empty grammar, for "none"."""
        options = {name: getattr(self, name) for name in SamplingOptions.model_fields}
        return options | {
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "seed": None if self.seed == -1 else self.seed,
            "grammar": self.grammar or None,
        }


class GenerationRequest(SamplingOptions):
    model: str | None = None
    stream: bool | None = None
    n_predict: int | None = None  # llama-server's names for the limit on tokens and for the schema
    json_schema: Json | None = None

    def options(self, max_tokens: int | None, schema: Json | None) -> Json:
        """The arguments are from the protocol's own fields. As in llama-server, `n_predict` comes first."""
        if schema is not None and self.json_schema is not None:
            raise ApiError(400, "Give either json_schema or a format, not both.", param="json_schema")
        limit = max_tokens if self.n_predict is None else self.n_predict
        return self.sampling() | {
            "max_tokens": None if limit in _UNLIMITED else limit,
            "schema": schema if self.json_schema is None else closed(self.json_schema),
        }


class SchemaHolder(Payload):
    schema_: Json | None = Field(None, alias="schema")


class Format(SchemaHolder):
    """Chat completions put the schema inside `json_schema`, and the other protocols beside `type`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: SchemaHolder | None = None


def schema_of(form: Format | None) -> Json | None:
    if form is None or form.type == "text":
        return None
    schema = (form.json_schema or form).schema_
    if schema is None and form.type == "json_schema":
        raise ApiError(400, "A format of the type json_schema needs a schema.")
    return {"type": "object"} if schema is None else schema


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None = None) -> Json:
    parameters = parameters or {"type": "object", "properties": {}}
    function = {"name": name, "description": description or "", "parameters": parameters, "strict": bool(strict)}
    return {"type": "function", "function": function}


def function_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def image_part(url: str | None) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def tool_result(call_id: str, parts: Sequence[Json]) -> tuple[Json, list[Json]]:
    """A tool's message holds only text. Also gives the other parts, for a user's message after the results."""
    text = "\n".join(part["text"] for part in parts if part["type"] == "text")
    return {"role": "tool", "tool_call_id": call_id, "content": text}, [p for p in parts if p["type"] != "text"]


def skipped_tools(kinds: Iterable[str | None]) -> dict[str, str]:
    """The header that says which tools were left out because only a hosted service can run them."""
    names = sorted({re.sub(r"[^a-z0-9_]", "?", (kind or "")[:40]) for kind in kinds})
    if not names:
        return {}
    request_log.current().count(skipped_tools=len(names))
    return {"Gemlet-Notice": f"Skipped hosted tools: {', '.join(names[:16])}."}


def thinks(effort: str | None) -> bool | None:
    return None if effort is None else effort not in ("none", "minimal")


class StreamOptions(Payload):
    include_usage: bool | None = None


class CompletionOptions(GenerationRequest):
    """What chat completions and completions share."""

    n: int | None = Field(None, ge=1, le=MOST_CHOICES)
    stop: str | list[str] | None = None
    logit_bias: dict[int, float] | None = None
    response_format: Format | None = None
    stream_options: StreamOptions | None = None

    def each_choice(self, max_tokens: int | None, **more: object) -> list[Json]:
        shared = self.options(max_tokens, schema_of(self.response_format)) | more
        shared |= {"stop": self.stop, "logit_bias": self.logit_bias or None}
        seed = self.sampling()["seed"]
        return [shared | {"seed": None if seed is None else seed + index} for index in range(self.n or 1)]

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def totals(self, replies: Sequence[Reply]) -> Json:
        """A prompt counts once, however many replies it has."""
        prompts = [reply.usage for reply in replies[:: self.n or 1]]
        read = sum(prompt.prompt_tokens for prompt in prompts)
        written = sum(reply.usage.completion_tokens for reply in replies)
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        details = {"prompt_tokens_details": {"cached_tokens": sum(prompt.cached_tokens for prompt in prompts)}}
        return {"usage": usage | details, "timings": asdict(replies[0].timings)}
