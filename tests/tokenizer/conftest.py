"""Real vocabularies, loaded once, and transformers' tokenizer for the same tokens."""

import pytest

from gemlet.formats import open_checkpoint
from gemlet.formats.gguf.container import read_gguf
from gemlet.tokenizer import Tokenizer, load_tokenizer
from gemlet.tokenizer.hf import folder_vocabulary
from tests.tokenizer.families import Samples
from tests.tokenizer.vocabularies import from_gguf


@pytest.fixture(scope="package")
def gemma3(gemma_270m):
    return load_tokenizer(open_checkpoint(gemma_270m))


@pytest.fixture(scope="package")
def gemma4(gemma4_vocab):
    return from_gguf(gemma4_vocab)


@pytest.fixture(scope="package")
def smol(smollm):
    return load_tokenizer(open_checkpoint(smollm))


@pytest.fixture(scope="package")
def reference4(gemma4_vocab):
    from transformers import GemmaTokenizer

    metadata = read_gguf(gemma4_vocab).metadata
    names, kinds = list(metadata["tokenizer.ggml.tokens"]), metadata["tokenizer.ggml.token_type"]
    reference = GemmaTokenizer(
        vocab={name: token for token, name in enumerate(names)},
        merges=[tuple(pair.split(" ")) for pair in metadata["tokenizer.ggml.merges"]],
    )
    # The channel and tool markers are left as ordinary added tokens, which gemlet must not trust.
    reference.add_tokens([name for name, kind in zip(names, kinds, strict=True) if kind == 4])
    reference.add_tokens([name for name, kind in zip(names, kinds, strict=True) if kind == 3], special_tokens=True)
    reference.chat_template = metadata["tokenizer.chat_template"]
    return reference


@pytest.fixture(scope="package")
def gemma4_json(reference4, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma4-tokenizer")
    reference4.save_pretrained(folder)
    return Tokenizer(folder_vocabulary(folder, gemma=True))


@pytest.fixture(scope="session")
def samples(llama_cpp_source, tmp_path_factory):
    return Samples(llama_cpp_source, tmp_path_factory.mktemp("tokenizers"))
