"""Qwen's and Mistral's tokenizers as transformers builds them, and the same as a folder and as GGUF keys.

The Qwen ones have the first tokens of the real vocabulary. No Mistral vocabulary is published with llama.cpp, so
those have Llama's tokens, with Mistral's control tokens and its ways of splitting text.
"""

import base64
import json
import re
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from gemlet.formats.gguf.container import read_gguf
from gemlet.model.family import MISTRAL, QWEN2, QWEN3, Family
from gemlet.tokenizer import Tokenizer
from gemlet.tokenizer.hf import folder_vocabulary
from tests.tokenizer.vocabularies import from_gguf, write_vocabulary

NAMES = ["qwen2.5", "qwen3", "mistral v1", "mistral v3", "tekken"]
SIZE = 6000
NORMAL, CONTROL, USER_DEFINED = 1, 3, 4

# Like those of Mistral 7B: the first has no tokens for its markers, and both write out a space before each text.
V1 = """{{ bos_token }}{% for m in messages %}
{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Wrong order.') }}{% endif %}
{{ ' [INST] ' + m.content + ' [/INST]' if m.role == 'user' else ' ' + m.content + eos_token }}{% endfor %}"""
V3 = V1.replace("' [INST] '", "'[INST] '").replace("' [/INST]'", "'[/INST]'")
MISTRAL_CONTROLS = ["[INST]", "[/INST]", "[TOOL_CALLS]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"]


class Sample(NamedTuple):
    family: Family
    reference: Any  # transformers' tokenizer
    folder: Path
    keys: dict[str, Any]  # under `tokenizer.ggml`, as llama.cpp's converter writes them
    from_folder: Tokenizer
    from_gguf: Tokenizer


class Samples:
    def __init__(self, llama_cpp_source: Path, root: Path):
        self._source, self._root, self._made = llama_cpp_source, root, {}

    def __getitem__(self, name: str) -> Sample:
        if name not in self._made:
            family, (reference, keys) = self._build(name)
            reference.save_pretrained(folder := self._root / name)
            path = write_vocabulary(self._root / f"{name}.gguf", **keys)
            own = Tokenizer(folder_vocabulary(folder, gemma=False))
            other = from_gguf(path, gemma=False, template=reference.chat_template)
            self._made[name] = Sample(family, reference, folder, keys, own, other)
        return self._made[name]

    def template(self, name: str) -> str:
        return (self._source / "models" / "templates" / f"{name}.jinja").read_text("utf-8")

    def _build(self, name):
        calls = ["<tool_call>", "</tool_call>"]
        if name == "qwen2.5":
            return QWEN2, self._qwen(calls, "Qwen-Qwen2.5-7B-Instruct")
        if name == "qwen3":
            more = ["<tool_response>", "</tool_response>", "<think>", "</think>"]
            return QWEN3, self._qwen(calls + more, "Qwen-Qwen3-0.6B")
        if name == "tekken":
            return MISTRAL, self._tekken()
        return MISTRAL, self._sentencepiece(*((MISTRAL_CONTROLS, V3) if name == "mistral v3" else ([], V1)))

    def _qwen(self, added, template):
        from transformers import Qwen2Tokenizer

        metadata = _metadata(self._source, "qwen2")
        tokens = [name.decode() for name in metadata["tokenizer.ggml.tokens"].raw()[:SIZE]]
        merges = [pair.decode() for pair in metadata["tokenizer.ggml.merges"].raw()[: SIZE - 256]]
        reference = Qwen2Tokenizer(_ids(tokens), [tuple(pair.split(" ")) for pair in merges])
        reference.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
        reference.add_tokens(added)
        reference.eos_token, reference.chat_template = "<|im_end|>", self.template(template)
        return reference, {
            "model": "gpt2",
            "pre": "qwen2",
            "tokens": [*tokens, "<|endoftext|>", "<|im_start|>", "<|im_end|>", *added],
            "token_type": [NORMAL] * SIZE + [CONTROL] * 3 + [USER_DEFINED] * len(added),
            "merges": merges,
            "bos_token_id": SIZE,  # from config.json, though no prompt has it
            "eos_token_id": SIZE + 2,
        }

    def _sentencepiece(self, controls, template):
        from transformers import LlamaTokenizer
        from transformers.tokenization_utils_base import generate_merges

        metadata = _metadata(self._source, "llama-spm")
        # The single characters come last.
        kept = [token for token in range(32000) if token < SIZE or 29871 <= token < 30100]
        names = list(metadata["tokenizer.ggml.tokens"])
        tokens = [names[token] for token in kept]
        scores, kinds = (metadata[f"tokenizer.ggml.{key}"][kept].tolist() for key in ("scores", "token_type"))
        reference = LlamaTokenizer(_ids(tokens), generate_merges(_ids(tokens), zip(tokens, scores, strict=True)))
        reference.add_tokens(controls, special_tokens=True)
        reference.add_bos_token, reference.chat_template = True, template
        return reference, {
            "model": "llama",
            "tokens": tokens + controls,
            "token_type": kinds + [CONTROL] * len(controls),
            "scores": scores + [0.0] * len(controls),
            "bos_token_id": 1,
            "eos_token_id": 2,
        }

    def _tekken(self):
        from transformers import PreTrainedTokenizerFast
        from transformers.convert_slow_tokenizer import bytes_to_unicode
        from transformers.integrations.mistral.tokenizer import MistralConverter

        # llama.cpp quotes the pattern of Mistral's files in a comment.
        source = (self._source / "src" / "llama-vocab.cpp").read_text("utf-8")
        pattern = json.loads(re.search(r'PRE_TYPE_TEKKEN:\s+//[^\n]*\s+// (".*")\n', source)[1])
        byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
        names = _metadata(self._source, "llama-bpe")["tokenizer.ggml.tokens"].raw()[:SIZE]
        controls = ["<unk>", "<s>", "</s>", *MISTRAL_CONTROLS]
        tekken = {
            "config": {"pattern": pattern},
            "vocab": [{"token_bytes": base64.b64encode(bytes(map(byte_of.get, x.decode()))).decode()} for x in names],
            "special_tokens": [{"rank": rank, "token_str": name} for rank, name in enumerate(controls)],
        }
        (path := self._root / "tekken.json").write_text(json.dumps(tekken))
        pipeline = MistralConverter(str(path)).converted()
        reference = PreTrainedTokenizerFast(tokenizer_object=pipeline, bos_token="<s>", eos_token="</s>")
        reference.add_bos_token, reference.chat_template = True, self.template("mistralai-Mistral-Nemo-Instruct-2407")
        return reference, {
            "model": "gpt2",
            "pre": "tekken",
            "tokens": controls + [name.decode() for name in names],
            "token_type": [CONTROL] * len(controls) + [NORMAL] * SIZE,
            "merges": [" ".join(pair) for pair in json.loads(pipeline.to_str())["model"]["merges"]],
            "bos_token_id": 1,
            "eos_token_id": 2,
        }


@cache
def _metadata(source, name):
    return read_gguf(source / "models" / f"ggml-vocab-{name}.gguf").metadata


def _ids(tokens):
    return {name: token for token, name in enumerate(tokens)}
