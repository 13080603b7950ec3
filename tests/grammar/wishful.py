"""A tiny model with a real vocabulary that tries to say a given reply, whatever a grammar forces or forbids."""

import numpy as np

from tests.api.scripted import Scripted

HELLO = [{"role": "user", "content": "Hello"}]


def tool(name, properties=None, required=(), **more):
    parameters = {"type": "object", "properties": properties or {}, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


class Wishful(Scripted):
    def __init__(self, tiny, layout, tokenizer):
        super().__init__(tiny, layout, tokenizer)
        # A control token is 0xFF and its id, which no text can be mistaken for.
        self._pieces = [piece or b"\xff%d;" % token for token, piece in enumerate(tokenizer.pieces())]
        self._ids = {piece: token for token, piece in enumerate(self._pieces)}
        self.steps = 0

    def says(self, *script, shortest=False):
        """Each part is text or a control token's name. Off the script, it takes the lowest id that is allowed."""
        controls = self.tokenizer.controls
        self._script = b"".join(self._pieces[controls[x]] if x in controls else x.encode() for x in script)
        self._sign, self.steps = -1 if shortest else 1, 0
        return self.model

    def _logits(self, hidden):
        (job,) = self.model.engine._jobs
        said = b"".join(self._pieces[token] for token in job.sequence.tokens[job.stats.prompt_tokens :])
        rest = self._script[len(said) :] if self._script.startswith(said) else b""
        logits = np.zeros((1, len(self.tokenizer)), np.float32)
        for length in range(1, min(len(rest), 16) + 1):
            if rest[:length] in self._ids and rest[:length] != b"\xff":
                logits[0, self._ids[rest[:length]]] = 2000 + 100 * self._sign * length
        self.steps += 1
        return logits
