"""Private: files of examples, as conversations or text, and then as the tokens that training reads."""

from gemlet.chat.family_template import tuning_template
from gemlet.datasets.encoder import encode_rows
from gemlet.datasets.reader import read_rows
from gemlet.datasets.rows import Columns, Example, Row

__all__ = ["Columns", "Example", "Row", "encode_rows", "read_rows", "tuning_template"]
