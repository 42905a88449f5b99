import logging
import os

# The models are tiny, and the suite may run on several processes.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    """Searches save their sensitivities in the user's cache; tests get one of their own."""
    import huggingface_hub.constants  # noqa: F401  (reads the real cache's place first)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def notices(caplog):
    """A function that returns every notice given so far, as one text."""
    caplog.set_level(logging.WARNING, "mlxq")
    return lambda: "\n".join(record.getMessage() for record in caplog.records if record.name == "mlxq")
