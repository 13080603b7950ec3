import pytest

from tests.cli.conftest import cli  # noqa: F401 (a fixture)
from tests.conversion.helpers import with_tokenizer


@pytest.fixture(scope="package")
def worded(tiny):
    """Gemma 3 with a tokenizer."""
    return with_tokenizer(tiny, tiny.reference("gemma3"), "gemma3-worded")
