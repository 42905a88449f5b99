"""The server's life: HTTP in a thread of its own, and the model in the caller's."""

import socket
from collections.abc import Callable, Mapping
from threading import Thread
from typing import Any

import mlx.core as mx
import uvicorn
from mlx_lm.models.cache import make_prompt_cache

from mlxq.errors import MlxqError
from mlxq.progress import notice
from mlxq.replies.sampling import default_sampling
from mlxq.runtime.loading import Loaded
from mlxq.runtime.settings import Settings
from mlxq.server.access import Access
from mlxq.server.engine import Engine
from mlxq.server.routes import application
from mlxq.server.tasks import Served
from mlxq.upstream.http import ImpatientConnection
from mlxq.wording import argument

_UNSTATED_CONTEXT = 131072
"""For a model whose config states none, such as a recurrent one."""

_LAST_SECONDS = 2


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except (OSError, OverflowError, UnicodeError) as error:
        raise MlxqError(
            f"Cannot listen on {host}, port {port}: {error}. Change {argument('host')} or {argument('port')}."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _served(loaded: Loaded, settings: Settings, context: int | None, variables: Mapping[str, Any]) -> Served:
    with loaded.running():
        mx.eval(logits := loaded.model(mx.zeros((1, 1), mx.int32), cache=make_prompt_cache(loaded.model)))
    context = context or loaded.context or _UNSTATED_CONTEXT
    sampling, most = default_sampling(loaded.generation, settings), loaded.memory.most_tokens(context) or 0
    if most < context or (loaded.memory.is_strict and most == loaded.context):
        notice(f"A prompt and its reply may have {most:,} tokens.")
    return Served(loaded.name, loaded.tokenizer, logits.shape[-1], most, sampling, settings, variables)


def run_server(
    listener: socket.socket,
    access: Access,
    loaded: Loaded,
    settings: Settings,
    context: int | None,
    variables: Mapping[str, Any],
    on_ready: Callable[[], object],
) -> None:
    """Serve until KeyboardInterrupt."""
    engine = Engine(loaded, settings)
    config = uvicorn.Config(
        application(_served(loaded, settings, context, variables), engine, access),
        http=ImpatientConnection,
        ws="none",
        lifespan="off",
        log_config=None,
        proxy_headers=False,
        timeout_graceful_shutdown=_LAST_SECONDS,
    )
    server = uvicorn.Server(config)
    (thread := Thread(target=server.run, args=([listener],), name="mlxq-http")).start()
    try:
        on_ready()
        engine.run(thread.is_alive)
    finally:
        server.should_exit = True
        thread.join()
