"""The model that Python users hold."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, Self, TypeVar, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from gemlet.api.constraints import FORMS, OutputFormat, output_format
from gemlet.api.options import (
    MOST_LOGPROBS,
    ChatOptions,
    GenerateOptions,
    check_names,
    sampling_from,
    stop_strings,
    whole_number,
)
from gemlet.api.prompts import Conversation, StreamedPrompt, as_messages, find_opening, is_prompt_list, token_ids
from gemlet.api.raw_prompts import check_raw_options, encode_raw, find_fim
from gemlet.api.reply import Logprob, Parsed, Reply
from gemlet.api.stream import Stream, Transcript, acomplete, cancel_all, complete, logprob_of
from gemlet.chat import ChatFormat, image_parts, in_thought, thought_markers
from gemlet.chat.messages import Message
from gemlet.chat.tools import find_markers, read_tools
from gemlet.engine import Engine, ImageSpan, LoadedAdapter, Prompt, Request, Scope, Stats, Thought
from gemlet.engine.branches import Branch
from gemlet.errors import CheckpointError, ClosedError, GemletError
from gemlet.fork_guard import unforked
from gemlet.formats import Checkpoint
from gemlet.grammar.matcher import Grammars
from gemlet.hub import name_of
from gemlet.media import Vision
from gemlet.tokenizer import IncrementalPrompt, Tokenizer

T = TypeVar("T")
RawPrompt = str | Sequence[int] | NDArray[np.integer] | Iterator[str]
ChatPrompt = str | Sequence[Message]

MOST_PROMPTS = 10_000  # in one list; every step looks at each that is waiting


class _Parts(NamedTuple):
    """All that holds memory or files, besides the engine."""

    checkpoint: Checkpoint
    tokenizer: Tokenizer | None
    vision: Vision
    grammars: Grammars | None
    chat_format: Callable[[Tokenizer], ChatFormat]  # makes it on first use
    adapter: LoadedAdapter | None = None


class Model:
    """Made by `gemlet.load`. Several threads may use one at once, and their requests are then batched."""

    def __init__(
        self, checkpoint: Checkpoint, engine: Engine, tokenizer: Tokenizer | None, progress: bool, download: bool = True
    ) -> None:
        self.engine, self._path, self.scope = engine, checkpoint.path, Scope()
        self.started: list[Stats] | None = None  # if a list, it gets each reply that this model or a copy starts
        vision = Vision(checkpoint, engine.backend, tokenizer, progress, download)
        grammars = Grammars(tokenizer, checkpoint.spec.vocab_size) if tokenizer is not None else None
        chat_format = cache(partial(ChatFormat, family=checkpoint.spec.family))
        # Scoped copies share this list, so that emptying it frees the parts whichever copies are still in use.
        self._held = [_Parts(checkpoint, tokenizer, vision, grammars, chat_format)]
        engine.on_close.append(self._held.clear)

    def __repr__(self) -> str:
        return f"<gemlet.Model {self.name}: {'closed' if self.closed else self.description}>"

    def close(self) -> None:
        """End the open streams and give back the memory, for every copy that shares the engine."""
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def closed(self) -> bool:
        return self.engine.closed

    @cached_property
    def name(self) -> str:
        """The repository that it was downloaded from, or else the name of its file or folder."""
        return name_of(self._path)

    @property
    def context(self) -> int:
        """The most tokens in a prompt and its reply."""
        return self.engine.context

    @property
    def uses_disk(self) -> bool:
        """Whether what it reads may be stored on disk. What is derived from its documents follows the same rule."""
        cache = self.engine.config.cache
        return bool(self.scope.on_disk and cache and cache.disk)

    @property
    def vocab_size(self) -> int:
        return self.engine.backend.spec.vocab_size

    @property
    def is_chat(self) -> bool:
        """Whether the model or its adapter has a chat template. Otherwise it is a base model, which continues text."""
        return bool(self._tokenizer and self._tokenizer.template)

    @property
    def can_infill(self) -> bool:
        """Whether its vocabulary has the tokens that `suffix` needs."""
        return find_fim(self._tokenizer) is not None

    @property
    def description(self) -> str:
        """Where it computes, for people."""
        parts = [self.engine.backend.description]
        if self.engine.backend.shortlisted:
            parts.append("shortlisted head")
        if self.engine.config.draft_model:
            parts.append("draft model")
        return ", ".join(parts)

    @unforked()
    def tokenize(self, text: str) -> list[int]:
        """Without BOS. Text never gives control tokens, even if it spells their names."""
        return self.tokenizer.encode(text)

    @unforked()
    def detokenize(self, token_ids: Sequence[int]) -> str:
        return self.tokenizer.decode(self._ids(token_ids))

    def logits(self, token_ids: Sequence[int] | NDArray[np.integer]) -> NDArray[np.float32]:
        """`[tokens, vocabulary]`: after each token, the logits of the next. The ids are used as they are."""
        return self.engine.logits(self._ids(token_ids), self.adapter)

    @overload
    def generate(self, prompt: RawPrompt, **options: Unpack[GenerateOptions[Parsed]]) -> Reply[Parsed]: ...  # type: ignore[overload-overlap]
    @overload
    def generate(
        self, prompt: Sequence[RawPrompt], **options: Unpack[GenerateOptions[Parsed]]
    ) -> list[Reply[Parsed]]: ...
    def generate(self, prompt: Any, **options: Any) -> Reply | list[Reply]:
        """Continue text (which gets one BOS), token ids, text that an iterator is yielding, or each of a list."""
        replies = complete(_start_each(self.generate_stream, prompt, options))
        return replies if is_prompt_list(prompt) else replies[0]

    @overload
    def chat(self, messages: ChatPrompt, **options: Unpack[ChatOptions[Parsed]]) -> Reply[Parsed]: ...  # type: ignore[overload-overlap]
    @overload
    def chat(self, messages: Sequence[ChatPrompt], **options: Unpack[ChatOptions[Parsed]]) -> list[Reply[Parsed]]: ...
    def chat(self, messages: Any, **options: Any) -> Reply | list[Reply]:
        """The assistant's next turn after a user's text, after OpenAI-shaped messages, or after each of a list."""
        replies = complete(_start_each(self.chat_stream, messages, options))
        return replies if is_prompt_list(messages) else replies[0]

    @overload
    async def agenerate(self, prompt: RawPrompt, **options: Unpack[GenerateOptions[Parsed]]) -> Reply[Parsed]: ...  # type: ignore[overload-overlap]
    @overload
    async def agenerate(
        self, prompt: Sequence[RawPrompt], **options: Unpack[GenerateOptions[Parsed]]
    ) -> list[Reply[Parsed]]: ...
    async def agenerate(self, prompt: Any, **options: Any) -> Reply | list[Reply]:
        replies = await acomplete(await _off_loop(_start_each, self.generate_stream, prompt, options))
        return replies if is_prompt_list(prompt) else replies[0]

    @overload
    async def achat(self, messages: ChatPrompt, **options: Unpack[ChatOptions[Parsed]]) -> Reply[Parsed]: ...  # type: ignore[overload-overlap]
    @overload
    async def achat(
        self, messages: Sequence[ChatPrompt], **options: Unpack[ChatOptions[Parsed]]
    ) -> list[Reply[Parsed]]: ...
    async def achat(self, messages: Any, **options: Any) -> Reply | list[Reply]:
        replies = await acomplete(await _off_loop(_start_each, self.chat_stream, messages, options))
        return replies if is_prompt_list(messages) else replies[0]

    async def agenerate_stream(self, prompt: RawPrompt, **options: Unpack[GenerateOptions[Parsed]]) -> Stream[Parsed]:
        return await _off_loop(partial(self.generate_stream, prompt, **options))

    async def achat_stream(self, messages: ChatPrompt, **options: Unpack[ChatOptions[Parsed]]) -> Stream[Parsed]:
        return await _off_loop(partial(self.chat_stream, messages, **options))

    @unforked()
    def generate_stream(self, prompt: RawPrompt, **options: Unpack[GenerateOptions[Parsed]]) -> Stream[Parsed]:
        if is_prompt_list(prompt):
            raise GemletError("A stream has one prompt; open one for each, and they will be computed together.")
        check_names(options, GenerateOptions.__optional_keys__)
        check_raw_options(prompt, options)
        if isinstance(prompt, Iterator):
            growing = IncrementalPrompt(self.tokenizer.encode_prompt, self.tokenizer)
            return self.submit(StreamedPrompt(prompt, growing, lambda ids, done: Prompt(ids, (), done)), [], options)
        ids = encode_raw(self.tokenizer, prompt, options) if isinstance(prompt, str) else self._ids(prompt)
        return self.submit(Prompt(ids), ids, options)

    @unforked()
    def chat_stream(self, messages: ChatPrompt, **options: Unpack[ChatOptions[Parsed]]) -> Stream[Parsed]:
        messages = as_messages(messages)
        opening = find_opening(messages)
        known = opening.fill("") if opening else messages
        conversation = self._conversation(known, options)
        ids = conversation.render(known)
        if not opening:
            return self.submit(conversation.prompt(ids, messages), ids, options, chat=True)
        growing = IncrementalPrompt(lambda text: conversation.render(opening.fill(text)), self.tokenizer)
        arriving = StreamedPrompt(
            opening.pieces, growing, lambda ids, done: conversation.prompt(ids, known if done else ())
        )
        return self.submit(arriving, ids, options, chat=True)

    def _conversation(self, messages: Sequence[Message], options: Mapping[str, Any]) -> Conversation:
        check_names(options, ChatOptions.__optional_keys__)
        if (thinking := options.get("thinking")) is None:
            thinking = bool(options.get("thinking_budget"))
        tools = read_tools(options.get("tools"))
        if options.get("tool_choice") == "none" and not find_markers(self.tokenizer):
            tools = []  # a prompted call is ordinary text, which cannot be ruled out
        conversation = Conversation(
            self.tokenizer, self.chat_format, bool(thinking), tools, bool(options.get("continue_last"))
        )
        for part in image_parts(messages):
            size, crops = options.get("image_tokens"), options.get("pan_and_scan")
            conversation.add_image(self._vision.expand(part, image_tokens=size, pan_and_scan=crops))
        return conversation

    def count_tokens(self, messages: ChatPrompt, **options: Unpack[ChatOptions]) -> int:
        """The length of the prompt that `chat` would read, whether or not it fits the context."""
        messages = as_messages(messages)
        conversation = self._conversation(messages, options)
        items = conversation.prompt(conversation.render(messages)).items
        return sum(item.count if isinstance(item, ImageSpan) else 1 for item in items)

    def prompt_logprobs(
        self, ids: Sequence[int], alternatives: int, stopped: Callable[[], bool] = lambda: False
    ) -> list[Logprob]:
        """For `ids[1:]`, or fewer once `stopped()` is true."""
        ids, found = self._ids(ids), []
        count = whole_number("logprobs", alternatives, 0, MOST_LOGPROBS) or 0
        for token, scores in zip(ids[1:], self.engine.scores(ids, count, self.adapter), strict=False):
            found.append(logprob_of(self._tokenizer, token, scores))
            if stopped():
                break
        return found

    def surprise(self, context_ids: Sequence[int], ids: Sequence[int]) -> float:
        """The negative log-likelihood of `ids` after `context_ids`, in nats. Nothing is stored."""
        scores = self.engine.scores(self._ids([*context_ids, *ids]), 0, self.adapter, len(context_ids) - 1)
        return -sum(one.chosen for one in scores)

    def branch_logits(self, stem: Sequence[int], branches: Sequence[Branch]) -> Iterator[NDArray[np.float32]]:
        """`[wanted, vocabulary]` for each continuation of `stem`, which is read only once. Nothing is stored."""
        checked = [Branch(self._ids(ids), wanted) for ids, wanted in branches]
        return self.engine.branch_logits(self._ids(stem), checked, self.adapter)

    @unforked()
    def prompt_ids(self, prompt: str | Sequence[Message], **options: Any) -> list[int]:
        """What `generate` would read for a text, or `chat` for messages without images."""
        if isinstance(prompt, str):
            check_raw_options(prompt, options)
            return encode_raw(self.tokenizer, prompt, options)
        return self._conversation(prompt, options).render(prompt)

    def unstored_tokens(self, ids: Sequence[int]) -> int:
        """How many tokens of a prompt would have to be read, since the prefix store lacks them."""
        return len(ids) - self.engine.stored_length(ids, self.scope, self.adapter)

    def submit(self, prompt: Prompt | StreamedPrompt, ending: list[int], options: Any, chat: bool = False) -> Stream:
        """Start a reply. `ending` ends as the prompt will, which says whether the reply begins inside a thought."""
        output, thought = OutputFormat(), None
        if any(options.get(name) is not None for name in (*FORMS, "tools", "tool_choice")):
            assert self.tokenizer is not None and self._grammars
            output = output_format(options, self._grammars, ending, chat)
        budget = whole_number("thinking_budget", options.get("thinking_budget"), 0)
        if budget is not None and (markers := thought_markers(self.tokenizer)):
            thought = Thought(*markers, budget, in_thought(self.tokenizer, ending))
        sampling, stop = sampling_from(options, self.checkpoint, output.banned), stop_strings(options.get("stop"))
        transcript = Transcript(
            self.tokenizer if stop else self._tokenizer, ending, stop, sampling.logprobs is not None, output
        )
        stop_ids = self._tokenizer.stop_ids if self._tokenizer else frozenset(self.checkpoint.eos_ids)
        if not chat and (fim := find_fim(self._tokenizer)) and fim.middle in ending:
            stop_ids |= fim.stop_ids
        request = Request(
            sampling=sampling,
            max_tokens=whole_number("max_tokens", options.get("max_tokens"), 0),
            stop_ids=frozenset() if options.get("ignore_eos") and not output.matcher else stop_ids,
            thought=thought,
            constraint=output.matcher,
            scope=self.scope,
            on_token=transcript.take,
            on_progress=options.get("on_progress"),
            on_end=transcript.finish,
            adapter=self.adapter,
        )
        job = self.engine.submit(request, prompt if isinstance(prompt, Prompt) else None)
        stream = Stream(self.engine, job, transcript)
        if self.started is not None:
            self.started.append(stream.stats)
        if isinstance(prompt, StreamedPrompt):
            prompt.start(self.engine, job)
        return stream

    def scoped(self, *, tenant: str = "", on_disk: bool = True, files: Iterable[str] = ()) -> "Model":
        """The same model and engine in a narrower `Scope`. What is left out stays, and nothing returns to the disk."""
        other, own = copy.copy(self), self.scope
        other.scope = Scope(tenant or own.tenant, on_disk=on_disk and own.on_disk, files=tuple(files) or own.files)
        return other

    def with_adapter(self, adapter: LoadedAdapter | None, tokenizer: Tokenizer | None) -> "Model":
        """The same engine and image encoder with another adapter, whose terms and template `tokenizer` has."""
        other = Model(self.checkpoint, self.engine, tokenizer, progress=False)
        grammars = self._grammars if tokenizer is self._tokenizer else other._grammars
        other._held[0] = other._parts._replace(adapter=adapter, vision=self._vision, grammars=grammars)
        return other

    def _ids(self, ids: object) -> list[int]:
        return token_ids(ids, self.vocab_size)

    @property
    def _parts(self) -> _Parts:
        try:
            return self._held[0]
        except IndexError:
            raise ClosedError from None

    @property
    def _tokenizer(self) -> Tokenizer | None:
        return self._parts.tokenizer

    @property
    def _vision(self) -> Vision:
        return self._parts.vision

    @property
    def _grammars(self) -> Grammars | None:
        return self._parts.grammars

    @property
    def checkpoint(self) -> Checkpoint:
        return self._parts.checkpoint

    @property
    def adapter(self) -> LoadedAdapter | None:
        return self._parts.adapter

    @property
    def tokenizer(self) -> Tokenizer:
        if (tokenizer := self._tokenizer) is None:
            raise CheckpointError(f"{self._path} has no tokenizer, so the model takes only token ids.")
        return tokenizer

    @property
    def chat_format(self) -> ChatFormat:
        return self._parts.chat_format(self.tokenizer)


async def _off_loop(work: Callable[..., T], *arguments: object) -> T:
    """Tokenising, decoding images and compiling grammars may each take long."""
    import asyncio  # only here, since importing it would slow every command's start

    return await asyncio.to_thread(work, *arguments)


def _start_each(start: Callable[..., Stream], given: Any, options: Mapping[str, Any]) -> list[Stream]:
    """Every prompt of a list is checked before any is waited for."""
    if not is_prompt_list(given):
        return [start(given, **options)]
    if len(given) > MOST_PROMPTS:
        raise GemletError(f"A list may have up to {MOST_PROMPTS:,} prompts, not {len(given):,}.")
    streams: list[Stream] = []
    try:
        for prompt in given:
            streams.append(start(prompt, **options))
    except BaseException as error:
        cancel_all(streams)
        error.add_note(f"This is about the prompt at index {len(streams)} of the list.")
        raise
    return streams
