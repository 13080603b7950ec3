import pytest

import gemlet


@pytest.fixture(scope="package")
def gemma(gemma_270m):
    """The real base model, with nothing that could carry over from one test to the next."""
    return gemlet.load(gemma_270m, device="cpu", cache=False, draft=False)


@pytest.fixture(scope="package")
def smol(smollm):
    return gemlet.load(smollm, device="cpu", cache="memory")
