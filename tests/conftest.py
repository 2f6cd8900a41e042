import gc
import os
from pathlib import Path

import pytest

# Tiny models gain nothing from threads, and the suite runs in several processes.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def pytest_collection_finish():
    gc.freeze()  # Every `train` collects garbage, and would walk all the imported modules each time.


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data sets named by DLOSS_TEST_DATA. Tests that need it skip without it."""
    folder = os.environ.get("DLOSS_TEST_DATA")
    if not folder:
        pytest.skip("DLOSS_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    from tests.loopback_hub import loopback_hub

    with loopback_hub(monkeypatch, tmp_path_factory.mktemp("hub-cache")) as server:
        yield server
