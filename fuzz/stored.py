"""What gemlet stores for itself. Each file is written as the docs describe it, and then used as a command uses it."""

import contextlib
import hashlib
import io
import json
import shutil
import sqlite3
import struct
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

import gemlet
from fuzz.cases import Case, Target, writing
from fuzz.models import MARKERS, read_folder, tokenizer_files, use_model, write_folder
from gemlet.cli import cache as cache_command
from gemlet.cli.terminal import json_text, printable
from gemlet.documents import search
from gemlet.documents.qa import record_rows
from gemlet.documents.qa.journal import Journal
from gemlet.documents.retrieval import index
from gemlet.documents.retrieval.database import NAME
from gemlet.documents.retrieval.entry import Entry
from gemlet.engine.cache.disk_format import Folder, digest
from gemlet.formats import open_checkpoint
from gemlet.shortlist import store
from gemlet.shortlist.build import ensure_shortlist
from gemlet.storage import home
from gemlet.tuning import soft_targets
from tests.tiny import VOCAB, build

FIXTURES = Path(__file__).parents[1] / "tests"
PROMPT = [token % 300 for token in range(520)]  # long enough to be stored
_ENTRY_JSON = Entry._fields[2:]
_TRAINED = ("value/a", "mean/a", "square/a")


def _json(case: Case, value: Any) -> bytes:
    return case.edited(json.dumps(value).encode())


def _generate(model: Path, prompt: list[int], **options: Any) -> None:
    gemlet.load(model, threads=1, device="cpu", **options).generate(prompt, max_tokens=2, seed=0)


def _prefix_seeds(tiny: Any, files: Path) -> Iterator[Any]:
    shutil.copytree(tiny.folder("gemma2"), files / "model")
    _generate(files / "model", PROMPT)
    shutil.copytree(Folder().root, files / "store")
    for entry in Folder().entries():
        data = entry.path.read_bytes()
        header = json.loads(data[48 : 48 + int.from_bytes(data[12:16], "little")])
        yield {"name": entry.path.name, "header": header, "keys": PROMPT[: header["tokens"]]}


def _run_prefixes(case: Case, files: Path, scratch: Path) -> None:
    folder = Folder()
    shutil.copytree(files / "store" / "pages", folder.pages)
    folder.snapshots.mkdir()
    with writing():
        keys = np.array(case.value["keys"], "<i8").tobytes()
        header = case.value["header"]
        text = _json(case, header | {"keys": digest(keys)} if isinstance(header, dict) and "keys" in header else header)
        lead = struct.pack("<8sII32s", b"GEMLETKV", 2, len(text), digest(text).encode())
        (folder.snapshots / case.value["name"].replace("/", "_")).write_bytes(lead + text + keys)
    with contextlib.redirect_stdout(io.StringIO()):
        cache_command.command("list")
    (bystander := folder.root / "x").touch()
    _generate(files / "model", [*PROMPT, 1, 2])
    assert bystander.exists(), "A file outside the store's folders was deleted."


@cache
def _shortlist_name(model: Path) -> str:
    return store.path_for(open_checkpoint(model)).name


def _shortlist_seeds(tiny: Any, files: Path) -> Iterator[Any]:
    # With more rows than a search keeps, the sketch's scores matter.
    model = tiny.save(build("gemma1", hidden_size=64, num_hidden_layers=1, vocab_size=3000), "fuzz-shortlist")
    shutil.copytree(model, files / "model")
    ensure_shortlist(files / "model", threads=1, force=True)
    data = (store.folder() / _shortlist_name(files / "model")).read_bytes()
    (files / "sketch").write_bytes(data[store.HEADER_BYTES :])
    yield {"header": json.loads(data[20 : store.HEADER_BYTES].rstrip(b"\0")) | {"checksum": "sound"}}


def _run_shortlist(case: Case, files: Path, scratch: Path) -> None:
    model, sketch = files / "model", case.edited((files / "sketch").read_bytes())
    with writing():
        text = json.dumps(case.value["header"]).encode()
        text = text.replace(b'"sound"', b"%d" % store.checksum(np.frombuffer(sketch, np.uint8), 0))
    lead = struct.pack("<8sIII", b"gemletSL", 1, len(text), zlib.crc32(text))
    store.folder().mkdir()
    (store.folder() / _shortlist_name(model)).write_bytes((lead + text).ljust(store.HEADER_BYTES, b"\0") + sketch)
    loaded = gemlet.load(model, threads=1, device="cpu", cache=False)
    for options in ({"temperature": 0}, {"top_k": 4, "repetition_penalty": 1.2}):
        loaded.generate([1, 2, 3], max_tokens=2, seed=0, **options)
    ensure_shortlist(model, threads=1)


def _index_seeds(tiny: Any, files: Path) -> Iterator[Any]:
    (files / "a.md").write_text(
        "# 1. Fees\n\nLate fees are 6%, but see Section 2.\n\n# 2. 违约\n\n违约金 fees 5000元。\n"
    )
    search("fees", files / "a.md")
    shutil.copytree(index.folder(), files / "index")
    (listed,) = index.Index().listing().values()
    entry = index.Index().entries([listed.id])[listed.id]
    parts = {name: json.loads(getattr(entry, name) or "null") for name in _ENTRY_JSON}
    parts["passages"][0][-1] = [[1, 0.1, 0.1, 0.5, 0.2, 0, 6]]  # a box
    lengths = np.frombuffer(entry.lengths, "<u4").tolist()
    yield parts | {"text_bytes": entry.text_bytes, "lengths": lengths, "notes": [[": a warning.", True]]}


def _run_index(case: Case, files: Path, scratch: Path) -> None:
    """The entry has the right checksum, and then the bytes of the whole file are edited."""
    file = shutil.copytree(files / "index", index.folder()) / NAME
    with writing(), contextlib.closing(sqlite3.connect(file)) as connection, connection:
        value = case.value
        parts = (json.dumps(value[name]).encode() for name in _ENTRY_JSON)
        entry = Entry(int(value["text_bytes"]), np.array(value["lengths"], "<u4").tobytes(), *parts)
        columns = ", ".join(f"{name} = ?" for name in ("checksum", *Entry._fields))
        connection.execute(f"UPDATE entries SET {columns}", (entry.checksum(), *entry))
    file.write_bytes(case.edited(file.read_bytes()))
    for hit in search("late fees 违约金 in Section 1", files / "a.md"):
        printable(hit.text + hit.location)
        assert hit.page is None or isinstance(hit.page, int), hit


def _journal_seeds(tiny: Any, files: Path) -> Iterator[Any]:
    for fixture in sorted(FIXTURES.glob("documents/qa/journal-v*.jsonl")):
        yield from (json.loads(line) | {"check": "sound"} for line in fixture.read_bytes().strip().splitlines())


def _run_journal(case: Case, files: Path, scratch: Path) -> None:
    with writing():
        check = hashlib.sha256(json.dumps(case.value.get("record")).encode()).hexdigest()[:32]
    (path := home() / "journal").write_bytes(_json(case, case.value).replace(b'"sound"', f'"{check}"'.encode()))
    if row := Journal(path).find("a.txt", "ab" * 32):
        record_rows.csv_record(record_rows.row_of(record_rows.record_of(row)))
        json_text([row, row["coverage"]["method"]])


def _adapter_seeds(tiny: Any, files: Path) -> Iterator[Any]:
    from tests.api.adapters.making import random_adapter

    base = read_folder(tiny.folder("gemma4-e")) | tokenizer_files()
    write_folder(Case(base), files / "model")
    unused = MARKERS.index("<unused0>")
    for only, terms in (("layers.0.", {unused: "byte"}), ("per_layer_in", {})):
        rows = {unused: np.ones(96, np.float32)}
        folder = random_adapter(files / "model", files / only, 0, only=only, rows=rows, terms=terms)
        yield {name: value for name, value in read_folder(folder).items() if "adapter" in name}


def _run_adapter(case: Case, files: Path, scratch: Path) -> None:
    write_folder(case, scratch / "adapter")
    use_model(files / "model", adapter=scratch / "adapter")


def _target_seeds(tiny: Any, files: Path) -> Iterator[Any]:
    yield {"version": 1, "count": 2, "records": [[[5, 300], [0.25, 0.75]], [[0, 9], [0.5, 0.5]]]}


def _run_targets(case: Case, files: Path, scratch: Path) -> None:
    """Each of a case's records is repeated to the format's width."""
    with writing(), np.errstate(over="ignore"):
        records = [tuple((part * 256)[:256] for part in record) for record in case.value["records"]]
        body = case.edited(np.array(records, soft_targets.RECORD).tobytes())
        fields = case.value["version"], case.value["count"], hashlib.sha256(body).digest()
        (path := scratch / "a.targets").write_bytes(struct.pack("<8sII32s", b"GEMLETTT", *fields) + body)
    if soft_targets.is_valid_shard(path, 2, VOCAB):
        ids, probabilities = soft_targets.StoredTargets([soft_targets.Span(path, 0, 2)])[0]
        assert ids.min() >= 0 and ids.max() < VOCAB and probabilities.min() >= 0 and probabilities.max() <= 1


def _training_seeds(tiny: Any, files: Path) -> Iterator[Any]:
    data = (FIXTURES / "tuning/checkpoint-v1.safetensors").read_bytes()
    metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
    run = json.loads(metadata.pop("run"))
    (files / "identity").write_text(json.dumps(run["identity"]))
    entries = {name: {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]} for name in _TRAINED}
    yield {"run": run, "metadata": metadata | {"crc32": "sound"}, "tensors": entries}


def _run_training(case: Case, files: Path, scratch: Path) -> None:
    import torch

    from gemlet.tuning import folder, state

    values, path = np.arange(6, dtype="<f4"), scratch / folder.STATE
    with writing():
        run = json.dumps(case.value["run"])
        header = json.dumps({"__metadata__": {"run": run} | case.value["metadata"]} | case.value["tensors"]).encode()
        header = header.replace(b'"sound"', b'"%08x"' % zlib.crc32(run.encode() + values.tobytes() * len(_TRAINED)))
    path.write_bytes(case.edited(struct.pack("<Q", len(header)) + header + values.tobytes()))
    tensors = {name: torch.zeros(2, 3) for name in _TRAINED}
    history = state.read_history(path, json.loads((files / "identity").read_text()))
    state.restore_state(path, tensors)
    assert all(tensor.view(-1).tolist() == values.tolist() for tensor in tensors.values())
    folder.write_plot(scratch, history.losses, history.validation)


TARGETS = {
    "adapter": Target(_adapter_seeds, _run_adapter, ("adapters",)),
    "teacher": Target(_target_seeds, _run_targets, ()),
    "training": Target(_training_seeds, _run_training, ("tuning",), libraries=("torch",)),
    "prefixes": Target(_prefix_seeds, _run_prefixes, ("engine",)),
    "shortlist": Target(_shortlist_seeds, _run_shortlist, ("shortlist",)),
    "index": Target(_index_seeds, _run_index, ("documents",)),
    "journal": Target(_journal_seeds, _run_journal, ("documents/qa",)),
}
