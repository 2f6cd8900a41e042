import os
from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def environment_restored():
    """In Transformers 4, training arguments leave their precision in the environment for the next ones."""
    with mock.patch.dict(os.environ):
        yield
