import logging
import os
import socket

# The models are tiny, and the suite may run on several processes.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# The tests run the code that a GPU runs. Those of the CPU's stand-ins ask for the fixture `stand_ins`.
os.environ.setdefault("MLXQ_KERNELS", "stock")

import pytest
from huggingface_hub import constants, hf_api
from standin_hub import standin_hub

from mlxq.device import on_cpu
from mlxq.output import remote

if on_cpu():  # it would call the C++ compiler for every fused kernel
    os.environ.setdefault("MLX_DISABLE_COMPILE", "1")


@pytest.fixture
def stand_ins(monkeypatch):
    monkeypatch.delenv("MLXQ_KERNELS")


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    """Searches save their sensitivities in the user's cache; tests get one of their own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def notices(caplog):
    """A function that returns every notice given so far, as one text."""
    caplog.set_level(logging.WARNING, "mlxq")
    return lambda: "\n".join(record.getMessage() for record in caplog.records if record.name == "mlxq")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A stand-in Hub on loopback, an empty cache, and a client that can reach nothing else."""

    def connect_to_the_standin(address, *arguments, connect=socket.create_connection, **options):
        if hub.url != f"http://{address[0]}:{address[1]}":
            pytest.fail(f"A request was about to go to {address}")
        return connect(address, *arguments, **options)

    with standin_hub() as hub:
        for name in ("HF_TOKEN", "NO_PROXY"):
            monkeypatch.setenv(name, hub.environment(tmp_path)[name])
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr(socket, "create_connection", connect_to_the_standin)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr(remote, "RETRY_SECONDS", (0, 0))
        yield hub
