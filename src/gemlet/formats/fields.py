"""Checked access to settings that came from a file: config.json or GGUF metadata."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeVar

import numpy as np

from gemlet.errors import CheckpointError
from gemlet.formats.files import quoted

T = TypeVar("T")

# Sizes and positions stay exact in float32, and far inside the kernels' 32-bit indices.
MAX_SIZE = 1 << 24


class Fields:
    """A null counts as absent, and an absent key without a default is an error."""

    def __init__(self, values: Mapping[str, Any], source: str, prefix: str = "") -> None:
        self.values, self.source, self.prefix = values, source, prefix

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(self.prefix + key)
        if isinstance(value, np.ndarray):
            return value.tolist()
        return default if value is None else value

    def has(self, key: str) -> bool:
        return self.values.get(self.prefix + key) is not None

    def integer(self, key: str, default: int | None = None, *, low: int = 1, high: int = MAX_SIZE) -> int:
        value = self.get(key, default)
        # Whole floats pass: some Gemma 3n files store a layer count as one.
        if type(value) not in (int, float) or not low <= value <= high or value != int(value):
            self.invalid(key, f"a whole number from {low:,} to {high:,}")
        return int(value)

    def number(self, key: str, default: float | None = None, *, low: float = 1e-12, high: float = 1e12) -> float:
        """Rounded to the shortest decimal that has the same float32, so that both formats give the same number."""
        value = self.get(key, default)
        if type(value) not in (int, float) or not low <= value <= high:
            self.invalid(key, f"a number from {low:g} to {high:g}")
        return float(str(np.float32(value)))

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (False, True):
            self.invalid(key, "true or false")
        return bool(value)

    def text(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            self.invalid(key, "a string")
        return value

    def section(self, key: str) -> "Fields":
        value = self.get(key, {})
        if not isinstance(value, dict):
            self.invalid(key, "an object")
        return Fields(value, self.source)

    def each(self, key: str, count: int, read: Callable[["Fields", str], T], default: Any = None) -> list[T]:
        """One value for each of `count` layers, from a list or from one value that holds for all."""
        value = self.get(key, default)
        if not isinstance(value, list):
            value = [value] * count
        if len(value) != count:
            self.invalid(key, f"one value for each of its {count} layers")
        return [read(Fields({self.prefix + key: item}, self.source, self.prefix), key) for item in value]

    def invalid(self, key: str, wanted: str) -> NoReturn:
        if not self.has(key):
            raise CheckpointError(f"{self.source} lacks the setting {self.prefix}{key}.")
        raise CheckpointError(f"{self.source} gives {self.prefix}{key} as {quoted(self.get(key))}, not {wanted}.")

    def unsupported(self, what: str) -> NoReturn:
        raise CheckpointError(f"{self.source} describes {what}, which gemlet does not run.")
