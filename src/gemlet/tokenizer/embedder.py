"""An embedding model's tokenizer: text to ids, and the control tokens that go before and after them."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gemlet.errors import CheckpointError
from gemlet.formats.embedder import EmbedderCheckpoint
from gemlet.formats.files import quoted, read_small
from gemlet.model.embedding import BertSpec
from gemlet.tokenizer.encoders import Encoder
from gemlet.tokenizer.gguf import gguf_vocabulary
from gemlet.tokenizer.hf import folder_vocabulary
from gemlet.tokenizer.stages import SPACE
from gemlet.tokenizer.tokenizer import Tokenizer, check_text
from gemlet.tokenizer.vocabulary import CONTROL, MARKER, UNKNOWN, reading_tokenizer

if TYPE_CHECKING:
    import tokenizers

_POST_PROCESSOR = re.compile(rb'"post_processor"\s*:\s*(?=[{n])')
_POST_PROCESSOR_BYTES = 1 << 16
_NO_TOKEN = (1 << 31) - 1


class EmbedderTokenizer(NamedTuple):
    encode: Encoder  # never gives a control token
    before: list[int]
    after: list[int]


def load_embedder_tokenizer(checkpoint: EmbedderCheckpoint) -> EmbedderTokenizer:
    path, body = checkpoint.path, checkpoint.spec.body
    with reading_tokenizer(path):
        if isinstance(body, BertSpec):
            loaded = _bert_from_gguf(path, checkpoint.metadata) if checkpoint.is_gguf else _bert_from_json(path)
        else:
            loaded = _of_embedding_gemma(checkpoint) or _of_decoder(checkpoint, body.family.vocabulary.is_gemma)

    def checked(ids: list[int]) -> list[int]:
        if ids and not 0 <= min(ids) <= max(ids) < body.vocab_size:
            raise CheckpointError(f"The tokenizer in {path} gives ids past the model's {body.vocab_size} tokens.")
        return ids

    def encode(text: str) -> list[int]:
        with reading_tokenizer(path):
            return checked(loaded.encode(check_text(text).lower() if checkpoint.spec.lower_case else check_text(text)))

    return EmbedderTokenizer(encode, checked(loaded.before), checked(loaded.after))


def _of_embedding_gemma(checkpoint: EmbedderCheckpoint) -> EmbedderTokenizer | None:
    """Every search loads this, and tokenizer.json takes ten times as long. None if tokens were added to that alone."""
    if checkpoint.is_gguf or checkpoint.spec.causal or not (path := checkpoint.path / "tokenizer.model").exists():
        return None
    from sentencepiece import SentencePieceProcessor

    pieces = SentencePieceProcessor(model_proto=read_small(path))
    if len(pieces) != checkpoint.spec.body.vocab_size:
        return None
    is_marker = cache(lambda token: bool(MARKER.fullmatch(pieces.id_to_piece(token).encode())))
    encode = _without_controls(pieces.encode, pieces.id_to_piece, is_marker)
    return EmbedderTokenizer(encode, [pieces.piece_to_id("<bos>")], [pieces.piece_to_id("<eos>")])


def _of_decoder(checkpoint: EmbedderCheckpoint, gemma: bool) -> EmbedderTokenizer:
    path, metadata = checkpoint.path, checkpoint.metadata
    if checkpoint.is_gguf:
        vocabulary = gguf_vocabulary(path, metadata, gemma=gemma)
    else:
        vocabulary = folder_vocabulary(path, gemma=gemma)
    if vocabulary is None:
        raise CheckpointError(f"{path} has no tokenizer.")
    tokenizer = Tokenizer(vocabulary, rows=checkpoint.spec.body.vocab_size)
    if checkpoint.spec.causal and vocabulary.path.suffix == ".json":
        return EmbedderTokenizer(tokenizer.encode, *_frame(read_small(vocabulary.path)))
    ends = not checkpoint.spec.causal or metadata.get("tokenizer.ggml.add_eos_token", not checkpoint.is_gguf)
    eos = tokenizer.control_id("<eos>") if gemma else tokenizer.eos_id
    before = [tokenizer.bos_id] if tokenizer.add_bos and tokenizer.bos_id is not None else []
    return EmbedderTokenizer(tokenizer.encode, before, [eos] if ends and eos is not None else [])


def _frame(pipeline: bytes) -> tuple[list[int], list[int]]:
    """What the post-processor of a tokenizer.json puts around a text, learnt without loading its vocabulary."""
    import tokenizers

    if not (found := _POST_PROCESSOR.search(pipeline)):
        return [], []
    stage, _ = json.JSONDecoder().raw_decode(pipeline[found.end() :][:_POST_PROCESSOR_BYTES].decode(errors="ignore"))
    model = {"type": "WordLevel", "vocab": {"a": _NO_TOKEN}, "unk_token": "a"}
    ids = tokenizers.Tokenizer.from_str(json.dumps({"model": model, "post_processor": stage})).encode("a").ids
    return ids[: ids.index(_NO_TOKEN)], ids[ids.index(_NO_TOKEN) + 1 :]


def _bert_from_json(folder: Path) -> EmbedderTokenizer:
    import tokenizers

    data = read_small(folder / "tokenizer.json")
    pipeline = tokenizers.Tokenizer.from_buffer(data)
    pipeline.no_padding()
    pipeline.no_truncation()
    pipeline.encode_special_tokens = True  # means: as ordinary text
    added = pipeline.get_added_tokens_decoder()
    controls = {token for token, entry in added.items() if entry.special and "unk" not in entry.content.lower()}
    return EmbedderTokenizer(_plain(pipeline, controls), *_frame(data))


def _bert_from_gguf(path: Path, metadata: Mapping[str, Any]) -> EmbedderTokenizer:
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    names, kinds = list(keys["tokens"]), keys["token_type"].tolist()
    controls = {token for token, kind in enumerate(kinds) if kind == CONTROL}
    unknown = keys["unknown_token_id"] if "unknown_token_id" in keys else kinds.index(UNKNOWN)
    if keys["model"] == "bert":
        # The converter marks the pieces that start a word, where WordPiece marks those that do not.
        for token, name in enumerate(names):
            names[token] = name if token in controls else name[1:] if name.startswith(SPACE) else f"##{name}"
        ids = {name: token for token, name in enumerate(names)}
        pipeline = Tokenizer(models.WordPiece(ids, unk_token=names[unknown]))
        lower = bool(keys.get("normalizer.lowercase", True))
        bare = bool(keys.get("normalizer.strip_accents", lower))
        pipeline.normalizer = normalizers.BertNormalizer(strip_accents=bare, lowercase=lower)
        pipeline.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    elif keys["model"] == "t5":
        pipeline = Tokenizer(models.Unigram(list(zip(names, keys["scores"].tolist(), strict=True)), unknown))
        if "precompiled_charsmap" in keys:
            pipeline.normalizer = normalizers.Precompiled(keys["precompiled_charsmap"].tobytes())
        pipeline.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    else:
        raise CheckpointError(
            f"{path} has a tokenizer of the kind {quoted(keys['model'])}, which gemlet does not read."
        )
    first = keys["cls_token_id"] if "cls_token_id" in keys else keys["bos_token_id"]
    last = keys["seperator_token_id"] if "seperator_token_id" in keys else keys["eos_token_id"]  # so spelled in GGUF
    return EmbedderTokenizer(_plain(pipeline, controls - {unknown}), [first], [last])


def _plain(pipeline: tokenizers.Tokenizer, controls: set[int]) -> Encoder:
    return _without_controls(
        lambda text: pipeline.encode(text, add_special_tokens=False).ids,
        lambda token: pipeline.id_to_token(token) or "",
        controls.__contains__,
    )


def _without_controls(split: Encoder, name: Callable[[int], str], is_control: Callable[[int], bool]) -> Encoder:
    """These vocabularies list control tokens among their words, so one that a text spells is split into its letters."""

    def encode(text: str) -> list[int]:
        parts = ([token] if not is_control(token) else split(" ".join(name(token))) for token in split(text))
        return [token for part in parts for token in part if not is_control(token)]

    return encode
