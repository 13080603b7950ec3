"""Small models, put where gemlet looks for the downloads of those that the manual names."""

import json
from functools import cached_property
from pathlib import Path

from gemlet import hub
from gemlet.hub import selection
from gemlet.hub.store import Manifest, Version
from tests import downloads, tiny
from tests.embedders import TinyEmbedder
from tests.media import models

ASSISTANT = "google/gemma-4-E2B-it-assistant"

_CONTROLS = ["<pad>", "<eos>", "<bos>", "<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>"]
_IMAGE_MARKERS = ["<|image>", "<image|>", "<|image|>"]


class StandIns:
    def __init__(self, root: Path) -> None:
        self._root, self._tiny = root, tiny.Tiny(root)

    def smollm(self) -> None:
        """For the default model. The others are as in `gemma4`, since tuning SmolLM2 takes a minute."""
        for repository in set(hub.ALIASES.values()):
            is_default = repository == hub.ALIASES[hub.DEFAULT_MODEL]
            _store(repository, _files(downloads.smollm() if is_default else self._folder_for(repository)))

    def gemma4(self) -> None:
        """For every alias, random weights that take images, think and have an assistant. `:Q8_0` gets the 270M."""
        for repository in set(hub.ALIASES.values()):
            _store(repository, _files(self._folder_for(repository)))
            _store(repository, {"model-Q8_0.gguf": downloads.gemma_270m()}, "Q8_0")
        _store(ASSISTANT, _files(self._assistant))

    def nothing(self) -> None:
        """No alias is on disk."""

    def _folder_for(self, repository: str) -> Path:
        return self._embedder if "embedding" in repository or repository == hub.FALLBACK_EMBEDDER else self._gemma4

    @cached_property
    def _embedder(self) -> Path:
        return TinyEmbedder("embeddinggemma2", self._root / "embedder").folder

    @cached_property
    def _assistant(self) -> Path:
        return self._tiny.save(tiny.build_assistant("gemma4-e"), "assistant")

    @cached_property
    def _gemma4(self) -> Path:
        from tokenizers import Tokenizer, normalizers
        from tokenizers.models import BPE

        model = models.build("gemma4-e")
        model.config.text_config.update({"max_position_embeddings": 1 << 15, "sliding_window": 512})
        folder = self._tiny.save(model, "gemma4")
        names = [*_CONTROLS, "▁", "\n", *(f"<0x{byte:02X}>" for byte in range(256))]
        names += [*(f"<unused{index}>" for index in range(tiny.IMAGE_START - len(names))), *_IMAGE_MARKERS]
        tokenizer = Tokenizer(BPE({name: token for token, name in enumerate(names)}, [], byte_fallback=True))
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tokenizer.add_special_tokens([*_CONTROLS, *_IMAGE_MARKERS])
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<bos>", "eos_token": "<eos>"}))
        return folder


def _files(folder: Path) -> dict[str, Path]:
    files = {str(file.relative_to(folder)): file for file in folder.rglob("*") if file.is_file()}
    return {name: file for name, file in files.items() if not name.startswith(".")}


def _store(repository: str, files: dict[str, Path], quant: str = "") -> None:
    manifest = Manifest.read(repository)
    manifest.folder.mkdir(parents=True, exist_ok=True)
    for name, file in files.items():
        (manifest.folder / name).parent.mkdir(exist_ok=True)
        (manifest.folder / name).symlink_to(file)
        manifest.files[name] = Version("stand-in", file.stat().st_size)
    manifest.choices.append(selection.choose(list(manifest.files), quant, repository))
    manifest.write()
