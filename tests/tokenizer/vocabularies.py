"""Small vocabularies, and tokenizers from GGUF files that have no weights."""

from dataclasses import replace

import gguf

from gemlet.formats.gguf.container import read_gguf
from gemlet.tokenizer import Tokenizer
from gemlet.tokenizer.gguf import gguf_vocabulary

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def from_gguf(path, gemma=True, **changes):
    return Tokenizer(replace(gguf_vocabulary(path, read_gguf(path).metadata, gemma=gemma), **changes))


def write_vocabulary(path, **keys):
    """Each keyword is a key under `tokenizer.ggml`."""
    writer = gguf.GGUFWriter(path, "gemma3")
    for key, value in keys.items():
        add = {str: writer.add_string, list: writer.add_array, bool: writer.add_bool, int: writer.add_uint32}
        add[type(value)](f"tokenizer.ggml.{key}", value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def letters(*markers):
    """The keys of a scored vocabulary that spells text letter by letter. Its markers are labelled as plain text."""
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", *markers, *BYTES, "▁", *map(chr, range(0x21, 0x7F))]
    return {"model": "llama", "tokens": tokens, "scores": [0.0] * len(tokens), "token_type": [1] * len(tokens)}


def show(tokenizer, ids):
    """Control tokens in ⟦⟧, so that they cannot be mistaken for text that spells them."""
    pieces = (tokenizer.piece(token) or f"⟦{tokenizer.name(token)}⟧".encode() for token in ids)
    return b"".join(pieces).decode()
