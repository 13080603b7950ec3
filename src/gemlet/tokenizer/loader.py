"""Reads a checkpoint's tokenizer from either format, and gives it an adapter's terms and template."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from gemlet.errors import CheckpointError
from gemlet.formats import Checkpoint
from gemlet.formats.files import quoted
from gemlet.model.adapter import Adapter
from gemlet.tokenizer.gguf import gguf_vocabulary
from gemlet.tokenizer.hf import folder_template, folder_vocabulary
from gemlet.tokenizer.stages import SPACE
from gemlet.tokenizer.tokenizer import Tokenizer
from gemlet.tokenizer.vocabulary import (
    USER_DEFINED,
    Merges,
    Scores,
    Vocabulary,
    default_template,
    reading_tokenizer,
    reserved_tokens,
    term_fault,
)

if TYPE_CHECKING:
    import tokenizers


def load_tokenizer(checkpoint: Checkpoint, adapter: Adapter | None = None) -> Tokenizer | None:
    """With the adapter's terms and template. None when the checkpoint has no vocabulary."""
    vocabulary = read_vocabulary(checkpoint, adapter)
    return None if vocabulary is None else Tokenizer(vocabulary, checkpoint.eos_ids, checkpoint.spec.vocab_size)


def read_vocabulary(checkpoint: Checkpoint, adapter: Adapter | None = None) -> Vocabulary | None:
    """With the adapter's template, and its terms as user-defined tokens whose names have `SPACE` for a space."""
    gemma = checkpoint.spec.family.vocabulary.is_gemma
    if checkpoint.is_gguf:
        vocabulary = gguf_vocabulary(checkpoint.path, checkpoint.metadata, gemma=gemma)
    else:
        vocabulary = folder_vocabulary(checkpoint.path, gemma=gemma)
    if vocabulary is None or adapter is None:
        return vocabulary
    if adapter.terms:
        vocabulary = _with_terms(vocabulary, adapter.terms, reserved_tokens(vocabulary, checkpoint))
    return replace(vocabulary, template=adapter.template or vocabulary.template)


def own_template(checkpoint: Checkpoint) -> str | None:
    """The model's chat template, without the cost of reading its tokens."""
    if not checkpoint.is_gguf:
        return folder_template(checkpoint.path)
    with reading_tokenizer(checkpoint.path):
        return default_template(checkpoint.metadata.get("tokenizer.chat_template"))


def _with_terms(vocabulary: Vocabulary, terms: Mapping[int, str], reserved: set[int]) -> Vocabulary:
    taken, names = set(vocabulary.names), {}
    for token, term in terms.items():
        if fault := term_fault(term, vocabulary):
            raise CheckpointError(f"The adapter's term {quoted(term)} {fault}.")
        names[token] = term.replace(" ", SPACE).encode()
        if token not in reserved or names[token] in taken:
            reason = "is a token already" if token in reserved else f"has the id {token}, which is not free"
            raise CheckpointError(f"The adapter's term {quoted(term)} {reason} in {vocabulary.path}.")
        taken.add(names[token])
    kinds, rules = vocabulary.kinds.copy(), vocabulary.rules
    kinds[list(terms)] = USER_DEFINED
    if not isinstance(rules, Scores | Merges):
        with reading_tokenizer(vocabulary.path):
            rules = _pipeline_with_terms(rules, terms)
    controls = {name: token for name, token in vocabulary.controls.items() if token not in terms}
    return replace(vocabulary, names=vocabulary.names.renamed(names), kinds=kinds, rules=rules, controls=controls)


def _pipeline_with_terms(pipeline: tokenizers.Tokenizer, terms: Mapping[int, str]) -> tokenizers.Tokenizer:
    """The library can add a token but not rename one, so this goes through its JSON."""
    settings = json.loads(pipeline.to_str())
    model, flags = settings["model"], dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    model["vocab"] = {terms.get(token, name): token for name, token in model["vocab"].items()}
    added = {entry["id"]: entry for entry in settings["added_tokens"]}
    added |= {token: {"id": token, "content": term, **flags} for token, term in terms.items()}
    settings["added_tokens"] = [added[token] for token in sorted(added)]
    return type(pipeline).from_str(json.dumps(settings))
