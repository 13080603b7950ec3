"""A folder of models as `ollama pull` leaves it."""

import hashlib
import json
from pathlib import Path


def add(folder: Path, name: str, model: Path | None, **others: bytes) -> Path:
    """`name` is [[HOST/]NAMESPACE/]MODEL:TAG, and `others` are further layers by kind. Returns the first's blob."""
    contents = ({"model": model.read_bytes()} if model else {}) | others | {"license": b"Gemma Terms of Use"}
    (folder / "blobs").mkdir(parents=True, exist_ok=True)
    layers, blobs = [], []
    for kind, data in contents.items():
        digest = hashlib.sha256(data).hexdigest()
        blobs.append(folder / "blobs" / f"sha256-{digest}")
        blobs[-1].write_bytes(data)
        layers.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
    parts = name.replace(":", "/").split("/")
    manifest = folder.joinpath("manifests", *["registry.ollama.ai", "library"][: 4 - len(parts)], *parts)
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))
    return blobs[0]
