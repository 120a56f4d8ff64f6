import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def freeze_heap():
    """The trainers collect garbage at every start, which would take most of these tests' time."""
    gc.freeze()
    yield
    gc.unfreeze()
