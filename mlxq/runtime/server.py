"""mlx-lm's OpenAI-style server, given one model that mlxq loads."""

import socket
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from http.server import ThreadingHTTPServer
from typing import Any

from mlx_lm.server import get_system_fingerprint
from mlx_lm.utils import maybe_set_recommended_wired_limit

from mlxq.device.kernels import generating
from mlxq.errors import MlxqError
from mlxq.runtime.generator import Generator, OneModel
from mlxq.runtime.handler import Handler
from mlxq.runtime.loading import Loaded
from mlxq.runtime.requests import Served
from mlxq.runtime.settings import Settings
from mlxq.wording import argument

_UNSTATED_CONTEXT = 131072
"""For a model whose config states none, such as a recurrent one."""


def _arguments(settings: Settings, origins: Sequence[str], template_options: Mapping[str, Any]) -> Namespace:
    """What `mlx_lm.server` would parse from its command line, whose parser it does not export."""
    unused = ("model", "adapter_path", "draft_model", "chat_template", "prompt_cache_bytes")
    return Namespace(
        **(dict(settings) | dict.fromkeys(unused)),
        allowed_origins=list(origins),
        chat_template_args=dict(template_options),
        trust_remote_code=False,
        pipeline=False,
        decode_concurrency=32,
        prompt_concurrency=8,
    )


def _bind(host: str, port: int) -> ThreadingHTTPServer:
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        # With the default queue of 5, a burst of clients has connections dropped.
        traits = {"address_family": family, "request_queue_size": socket.SOMAXCONN}
        return type("Server", (ThreadingHTTPServer,), traits)((host, port), Handler)
    except (OSError, OverflowError, UnicodeError) as error:
        raise MlxqError(
            f"Cannot listen on {host}, port {port}: {error}. Change {argument('host')} or {argument('port')}."
        ) from error


def _served(provider: OneModel, settings: Settings, context: int | None) -> Served:
    """Waits for the model."""
    name, vocabulary, stated = provider.ready.result()
    context, longest = context or stated or _UNSTATED_CONTEXT, settings["max_tokens"]
    defaults = {
        "max_tokens": longest if longest > 0 else context,
        "temperature": settings["temp"],
        "top_k": settings["top_k"],
    }
    adapter, draft = (path and str(path) for path in (settings["adapter_path"], settings["draft_model"]))
    return Served(name, vocabulary, context, adapter or None, draft or None, defaults)


def run_server(
    load: Callable[[], Loaded],
    settings: Settings,
    *,
    host: str,
    port: int,
    context: int | None,
    allowed_origins: Sequence[str],
    template_options: Mapping[str, Any],
    on_ready: Callable[[str], None] | None,
) -> None:
    with _bind(host, port) as server, generating():
        maybe_set_recommended_wired_limit()
        provider = OneModel(_arguments(settings, allowed_origins, template_options), load)
        generator = Generator(provider)
        try:
            served = _served(provider, settings, context)
            server.RequestHandlerClass = partial(
                Handler, served, generator, system_fingerprint=get_system_fingerprint()
            )
            if on_ready:
                on_ready(f"http://{f'[{host}]' if ':' in host else host}:{server.server_port}/v1")
            server.serve_forever()
        finally:
            generator.stop_and_join()
