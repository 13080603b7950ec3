"""A tiny model with a real vocabulary, whose replies a test dictates."""

import numpy as np

import gemlet
from gemlet.backends.devices import open_backend
from gemlet.engine import CacheConfig, Engine, EngineConfig
from gemlet.formats import open_checkpoint
from tests.tiny import build


class Scripted:
    def __init__(self, tiny, layout, tokenizer):
        sizes = {"vocab_size": len(tokenizer), "hidden_size": 32, "hidden_size_per_layer_input": 0}
        checkpoint = open_checkpoint(tiny.save(build(layout, **sizes), f"scripted-{layout}"))
        backend = open_backend(checkpoint.spec, checkpoint.tensors, device="cpu", threads=1)
        backend.logits = self._logits
        engine = Engine(backend, EngineConfig(cache=CacheConfig(1 << 28), paced=True))
        self.tokenizer, self.model = tokenizer, gemlet.Model(checkpoint, engine, tokenizer, False)

    def says(self, *script):
        """Each part is an id, a control token's name, or a list of ids."""
        parts = [self.tokenizer.controls[part] if isinstance(part, str) else part for part in script]
        self._script = iter(np.hstack(parts).tolist())
        return self.model

    def _logits(self, hidden):
        logits = np.zeros((len(hidden), len(self.tokenizer)), np.float32)
        for row in logits:
            row[next(self._script)] = 100
        return logits
