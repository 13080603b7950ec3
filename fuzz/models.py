"""GGUF files and folders of safetensors: opened, their tokenizers read, and run on the native back end."""

import json
import math
import random
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gemlet
from fuzz.cases import Case, Target, writing

# Every tensor reads from these. Whatever its type, such bytes are modest numbers, so most cases reach the logits.
WEIGHTS = bytes(random.Random(0).choices(range(0x30, 0x3C), k=1 << 19))

MARKERS = ["<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>", "<unused0>"]
TOKENS = [*MARKERS, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"abcdefghijklmnopqrstuvwxyz", "it", "▁it"]
MERGES = [("i", "t"), ("▁", "it")]
TEMPLATE = "{% for m in messages %}<start_of_turn>{{ m.role }}\n{{ m.content }}<end_of_turn>\n{% endfor %}"


def use_model(path: Path, **options: Any) -> None:
    model = gemlet.load(path, threads=1, device="cpu", cache=False, **options)
    # Longer than the window, so that local layers' pages are reached too.
    model.generate("Every byte of it ~ 好", max_tokens=2, seed=0)
    model.chat([{"role": "user", "content": "Hi"}], max_tokens=1, seed=0)


def _gguf_seeds(tiny: Any, files: Path) -> Iterator[Any]:
    import gguf

    merges = {"merges": [" ".join(pair) for pair in MERGES]}
    scored = {"model": "llama", "scores": [-float(token) for token in range(len(TOKENS))]}
    vocabularies = {
        "gemma2": scored,
        "gemma3": scored,
        "gemma3n": scored,
        "gemma4-e": merges | {"model": "gemma4"},
        "gemma4-moe": merges | {"model": "gemma4"},
        "llama": merges | {"model": "gpt2", "pre": "smollm"},
    }
    kinds = [gguf.GGMLQuantizationType[name].value for name in ("Q4_0", "Q5_1", "Q8_0", "IQ4_NL", "BF16")]
    for layout, vocabulary in vocabularies.items():
        reader = gguf.GGUFReader(tiny.gguf(layout))
        keys = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
        vocabulary = vocabulary | {"tokens": TOKENS, "token_type": [1] * len(TOKENS), "bos_token_id": 2}
        keys |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
        tensors = {}
        for number, tensor in enumerate(reader.tensors):
            shape = tensor.shape.tolist()
            tensors[tensor.name] = [shape, kinds[number % 5] if len(shape) > 1 and shape[0] % 32 == 0 else 0, 0]
        yield {"keys": keys | {"tokenizer.chat_template": TEMPLATE}, "tensors": tensors}


def _gguf_string(text: str) -> bytes:
    data = text.encode(errors="surrogatepass")
    return struct.pack("<Q", len(data)) + data


def _gguf_value(value: Any) -> tuple[int, bytes]:
    if isinstance(value, str):
        return 8, _gguf_string(value)
    if isinstance(value, list):
        items = [_gguf_value(item) for item in value]
        return 9, struct.pack("<IQ", items[0][0] if items else 5, len(items)) + b"".join(data for _, data in items)
    if type(value) is int:
        kind, code = (5, "i") if abs(value) < 1 << 31 else (10, "Q")
    else:
        kind, code = {bool: (7, "?"), float: (6, "f")}[type(value)]
    return kind, struct.pack("<" + code, value)


def _run_gguf(case: Case, files: Path, scratch: Path) -> None:
    with writing():
        keys, tensors = case.value["keys"], case.value["tensors"]
        parts = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(keys))]
        for name, value in keys.items():
            kind, data = _gguf_value(value)
            parts += [_gguf_string(name), struct.pack("<I", kind), data]
        for name, (shape, kind, offset) in tensors.items():
            parts += [_gguf_string(name), struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)]
        header = b"".join(parts)
    (scratch / "model.gguf").write_bytes(case.edited(header + bytes(-len(header) % 32) + WEIGHTS))
    use_model(scratch / "model.gguf")


def read_folder(folder: Path) -> dict[str, Any]:
    """A folder's JSON files and the headers of its safetensors, as `write_folder` takes them."""
    files = {}
    for path in sorted(folder.iterdir()):
        if path.suffix == ".json":
            files[path.name] = json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            data = path.read_bytes()
            entries = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
            files[path.name] = {name: _placeless(entry) for name, entry in entries.items()}
    return files


def _placeless(entry: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entry.items() if key != "data_offsets"}


def _placed(entry: Any) -> Any:
    match entry:
        case {"dtype": kind, "shape": list(shape)} if all(type(size) is int for size in shape):
            return {"data_offsets": [0, math.prod(shape) * (4 if kind in ("F32", "I32") else 2)]} | entry
    return entry


def write_folder(case: Case, folder: Path) -> None:
    """Edits go to one file, which the first of them picks."""
    with writing():
        contents = {}
        for name, value in case.value.items():
            if name.endswith(".safetensors"):
                header = json.dumps({key: _placed(entry) for key, entry in value.items()}).encode()
                contents[name] = struct.pack("<Q", len(header)) + header + WEIGHTS
            else:
                contents[name] = json.dumps(value).encode() if name.endswith(".json") else value.encode("latin-1")
        if case.edits:
            name = list(contents)[case.edits[0][0] % len(contents)]
            contents[name] = case.edited(contents[name])
        folder.mkdir()
        for name, data in contents.items():
            (folder / name.replace("/", "_")).write_bytes(data)


def _sentencepiece_model() -> str:
    def field(number: int, data: bytes) -> bytes:
        return bytes([number << 3 | 2, len(data)]) + data

    pieces = [field(1, token.encode()) + b"\x15" + struct.pack("<f", -number) for number, token in enumerate(TOKENS)]
    is_bpe, no_space_prefix = field(2, b"\x18\x02"), field(3, b"\x18\x00")
    return (is_bpe + no_space_prefix + b"".join(field(1, piece) for piece in pieces)).decode("latin-1")


def tokenizer_files() -> dict[str, Any]:
    import tokenizers

    ids = {name: token for token, name in enumerate(TOKENS)}
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE(ids, MERGES, byte_fallback=True))
    pipeline.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    pipeline.add_special_tokens(MARKERS)
    settings = {"bos_token": "<bos>", "eos_token": {"content": "<eos>"}, "chat_template": TEMPLATE}
    settings["added_tokens_decoder"] = {"4": {"content": MARKERS[4], "special": True}}
    return {"tokenizer.json": json.loads(pipeline.to_str()), "tokenizer_config.json": settings}


def _folder_seeds(tiny: Any, files: Path) -> Iterator[Any]:
    for layout in ("gemma3-multimodal", "gemma3n", "gemma4-moe", "llama"):
        yield read_folder(tiny.folder(layout)) | tokenizer_files()
    old = read_folder(tiny.folder("gemma1")) | tokenizer_files() | {"tokenizer.model": _sentencepiece_model()}
    del old["tokenizer.json"]
    yield old


def _run_folder(case: Case, files: Path, scratch: Path) -> None:
    write_folder(case, scratch / "model")
    use_model(scratch / "model")


TARGETS = {
    "gguf": Target(_gguf_seeds, _run_gguf, ("formats", "tokenizer")),
    "safetensors": Target(_folder_seeds, _run_folder, ("formats", "tokenizer")),
}
