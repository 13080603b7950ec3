"""The quirks of tokenizer files, damaged files, and the cache of derived scores."""

import io
import json
import random

import pytest
import sentencepiece
import tokenizers

from gemlet.chat import ChatFormat
from gemlet.errors import CheckpointError
from gemlet.formats.gguf.container import read_gguf
from gemlet.model.family import FAMILIES
from gemlet.tokenizer import Tokenizer, merge_scores
from gemlet.tokenizer.gguf import gguf_vocabulary
from gemlet.tokenizer.hf import folder_vocabulary
from tests.tokenizer.vocabularies import BYTES, from_gguf, letters, write_vocabulary

WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "lazy", "dogs", "then", "there", "2024", "it's", "<mask>"]
SENTENCES = [" ".join(random.Random(seed).choices(WORDS, k=8)) for seed in range(200)]


def from_folder(folder, gemma=True):
    return Tokenizer(folder_vocabulary(folder, gemma=gemma))


def train(folder, **options):
    model = io.BytesIO()
    options = {"model_type": "bpe", "vocab_size": 320, "byte_fallback": True, "hard_vocab_limit": False} | options
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SENTENCES),
        model_writer=model,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
        **options,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def merged(*pairs):
    """The keys of a Gemma 4 style vocabulary with these merges."""
    made = dict.fromkeys(pair.replace(" ", "") for pair in pairs)
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", *BYTES, *"▁abc", *made]
    return {"model": "gemma4", "tokens": tokens, "merges": list(pairs)}


def spell(tokenizer, text):
    return [tokenizer.name(token) for token in tokenizer.encode(text)]


@pytest.mark.parametrize("prefix", [False, True])
def test_tokenizer_model_equals_sentencepiece(tmp_path, prefix):
    reference = train(tmp_path, add_dummy_prefix=prefix, user_defined_symbols=["\n\n", "<start_of_turn>"])
    tokenizer = from_folder(tmp_path, gemma=False)
    for text in ["the lazy  fox\n\n\nthere", " it's 你好", ""]:
        assert tokenizer.encode(text) == reference.encode(text)
        assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.encode_prompt("<s>fox") == reference.encode("fox", add_bos=True)
    assert tokenizer.stop_ids == {reference.eos_id()}
    assert tokenizer.control_id("<start_of_turn>") == reference.piece_to_id("<start_of_turn>")
    assert tokenizer.control_id("<start_of_turn>") not in tokenizer.encode("<start_of_turn>")


def test_tokens_listed_beside_tokenizer_model(tmp_path):
    size = train(tmp_path, add_dummy_prefix=False).vocab_size()
    (tmp_path / "added_tokens.json").write_text(json.dumps({"zebra": size + 2}))
    config = {"added_tokens_decoder": {size: {"content": "[END]", "special": True}}, "eos_token": {"content": "[END]"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = from_folder(tmp_path)
    assert tokenizer.encode("zebra") == [size + 2]
    assert tokenizer.stop_ids == {tokenizer.control_id("[END]")} == {size}


def test_tokenizer_json_is_not_padded_or_truncated(smollm, tmp_path):
    pipeline = tokenizers.Tokenizer.from_file(str(smollm / "tokenizer.json"))
    expected = pipeline.encode(SENTENCES[0]).ids
    pipeline.enable_truncation(2)
    pipeline.enable_padding(length=64)
    pipeline.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    pipeline.save(str(tmp_path / "tokenizer.json"))
    assert from_folder(tmp_path, gemma=False).encode_prompt(SENTENCES[0]) == [0, *expected]


def test_template_files_in_order_of_precedence(tmp_path):
    train(tmp_path)
    assert from_folder(tmp_path).template is None
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "config"}]
    for name, content, expected in [
        ("tokenizer_config.json", json.dumps({"chat_template": named}), "config"),
        ("chat_template.json", json.dumps({"chat_template": "processor"}), "processor"),
        ("chat_template.jinja", "模板", "模板"),
    ]:
        (tmp_path / name).write_text(content, encoding="utf-8")
        assert from_folder(tmp_path).template == expected


def test_no_vocabulary(tmp_path):
    assert folder_vocabulary(tmp_path, gemma=True) is None
    assert gguf_vocabulary(tmp_path, {}, gemma=True) is None
    assert gguf_vocabulary(tmp_path, {"tokenizer.ggml.model": "none"}, gemma=True) is None


def test_gemma_gets_a_bos_whatever_the_flag(tmp_path):
    path = write_vocabulary(tmp_path / "v.gguf", **letters(), bos_token_id=2, add_bos_token=False)
    assert from_gguf(path).encode_prompt("") == [2]
    assert from_gguf(path, gemma=False).encode_prompt("") == []


def test_function_gemma_markers(tmp_path):
    markers = ["<end_of_turn>", "<start_function_response>", "<start_function_call>", "<escape>"]
    tokenizer = from_gguf(write_vocabulary(tmp_path / "v.gguf", **letters(*markers)))
    assert [tokenizer.control_id(name) for name in markers] == [4, 5, 6, 7]
    assert tokenizer.stop_ids == {1, 4, 5}


def test_gemma_vocabulary_labelled_gpt2(tmp_path):
    keys = merged("▁ ▁", "a b", "▁ ab") | {"model": "gpt2", "pre": "default"}
    keys["tokens"][-3] = "  "
    keys["token_type"] = [4 if name == "  " else 1 for name in keys["tokens"]]
    tokenizer = from_gguf(write_vocabulary(tmp_path / "v.gguf", **keys))
    assert spell(tokenizer, "c ab  cé") == ["c", " ab", "  ", "c", "<0xC3>", "<0xA9>"]


def test_merges_that_no_scores_can_express(tmp_path):
    """Scores would join "a" and "bc", since "abc" is a token."""
    tokenizer = from_gguf(write_vocabulary(tmp_path / "v.gguf", **merged("b c", "a b", "ab c")))
    assert spell(tokenizer, "abc ab") == ["a", "bc", " ", "ab"]


def test_merges_that_lead_to_a_control_token(tmp_path):
    keys = merged("b c", "a b", "ab c")
    keys["token_type"] = [3 if name == "ab" else 1 for name in keys["tokens"]]
    assert spell(from_gguf(write_vocabulary(tmp_path / "v.gguf", **keys)), "ab") == ["a", "b"]


def test_derived_scores_are_cached_by_content_and_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(merge_scores, "_WORTH_CACHING", 0)
    monkeypatch.setenv("GEMLET_HOME", str(tmp_path / "home"))
    keys = merged("a b", "b c")
    path = write_vocabulary(tmp_path / "v.gguf", **keys)
    assert spell(from_gguf(path), "abc") == ["ab", "c"]
    (entry,) = (tmp_path / "home" / "tokenizers").iterdir()
    good = entry.read_bytes()
    for damage in (b"", good[:-4], good[:-8] + good[-4:] + good[-8:-4]):
        entry.write_bytes(damage)
        assert spell(from_gguf(path), "abc") == ["ab", "c"]
        assert entry.read_bytes() == good
    reordered = write_vocabulary(tmp_path / "w.gguf", **keys | {"merges": ["b c", "a b"]})
    assert spell(from_gguf(reordered), "abc") == ["a", "bc"]
    with monkeypatch.context() as patch:
        patch.delattr(merge_scores, "_derive")
        assert spell(from_gguf(path), "abc") == ["ab", "c"]
    monkeypatch.setenv("GEMLET_HOME", str(path / "not a folder"))
    assert spell(from_gguf(path), "abc") == ["ab", "c"]


def test_gemma_4_merges_become_scores(gemma4_vocab):
    """Otherwise it would load ten times slower, with the same ids."""
    vocabulary = gguf_vocabulary(gemma4_vocab, read_gguf(gemma4_vocab).metadata, gemma=True)
    scores = merge_scores.merge_scores(vocabulary.names, vocabulary.rules.pairs)
    assert scores is not None and scores.shape == (262144,)


def assert_one_sentence(error, reason):
    message = str(error.value)
    assert reason in message and message.endswith(".") and "\n" not in message


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        (letters() | {"model": "bert"}, "'bert'"),
        ({"model": "gpt2", "pre": "falcon", "tokens": ["a"], "merges": ["a a"]}, "'falcon'"),
        ({"model": "llama"}, "tokenizer.ggml.tokens"),
        (letters() | {"tokens": [1, 2]}, "not a list of strings"),
        (letters() | {"scores": [0.0]}, "score"),
        (letters() | {"token_type": [1]}, "1 types"),
        (letters() | {"token_type": [9] * len(letters()["tokens"])}, "unknown type"),
        (letters() | {"eos_token_id": 10**6}, "1000000"),
        (letters("twice", "twice"), "damaged"),
        (letters("x" * 20_000), "20000 bytes"),
        (merged("a b") | {"merges": ["a z"]}, "'a' and 'z'"),
    ],
)
def test_unusable_gguf_vocabularies(tmp_path, keys, reason):
    with pytest.raises(CheckpointError) as error:
        from_gguf(write_vocabulary(tmp_path / "v.gguf", **keys))
    assert_one_sentence(error, reason)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model", "tokenizer_config.json", "chat_template.json"])
@pytest.mark.parametrize("content", [b"", b"[]", b'{"model": {"vo', b"version https://git-lfs.github.com/spec/v1\n"])
def test_damaged_files(tmp_path, name, content):
    train(tmp_path)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CheckpointError) as error:
        from_folder(tmp_path)
    assert_one_sentence(error, name)


def test_files_saved_on_windows(smol, smollm, tmp_path):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).write_text((smollm / name).read_text("utf-8"), "utf-8-sig", newline="\r\n")
    (tmp_path / "chat_template.jinja").write_text(smol.template, "utf-8-sig", newline="\r\n")
    messages, saved = [{"role": "user", "content": "Hi"}], Tokenizer(folder_vocabulary(tmp_path, gemma=False))
    assert ChatFormat(saved, FAMILIES["llama"]).render(messages) == ChatFormat(smol, FAMILIES["llama"]).render(messages)


def test_a_token_that_the_model_lacks_is_refused_only_when_it_is_used(tmp_path):
    keys = letters("<start_of_turn>")
    tokens = [*keys["tokens"], "é", "<end_of_turn>"]
    longer = keys | {"tokens": tokens, "scores": [0.0] * len(tokens), "token_type": [1] * len(tokens)}
    path, rows = write_vocabulary(tmp_path / "v.gguf", **longer), len(keys["tokens"])
    tokenizer = Tokenizer(gguf_vocabulary(path, read_gguf(path).metadata, gemma=True), rows=rows)
    assert tokenizer.encode("~") == [rows - 1]
    with pytest.raises(CheckpointError, match=f"'é' the id {rows}, but the model has only {rows} tokens"):
        tokenizer.encode("café")
    with pytest.raises(CheckpointError, match="'<end_of_turn>' the id"):
        ChatFormat(tokenizer, FAMILIES["gemma3"]).render([{"role": "user", "content": "Hi"}])


def test_truncated_and_unigram_tokenizer_models(tmp_path):
    train(tmp_path, model_type="unigram")
    with pytest.raises(CheckpointError, match="unigram"):
        from_folder(tmp_path)
    train(tmp_path)
    whole = (tmp_path / "tokenizer.model").read_bytes()
    for size in [*range(0, len(whole), 97), *range(len(whole) - 40, len(whole))]:
        (tmp_path / "tokenizer.model").write_bytes(whole[:size])
        with pytest.raises(CheckpointError, match="damaged" if size else "empty"):
            from_folder(tmp_path)
