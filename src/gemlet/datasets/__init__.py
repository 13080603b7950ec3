"""Private: files of examples, as conversations or text, and then as the tokens that training reads."""

from gemlet.datasets.encoding import encode_rows
from gemlet.datasets.reading import read_rows
from gemlet.datasets.rows import Columns, Example, Row
from gemlet.text.family_template import tuning_template

__all__ = ["Columns", "Example", "Row", "encode_rows", "read_rows", "tuning_template"]
