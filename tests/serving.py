"""`mlxq.serve` in a thread of the test's process."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

import openai

import mlxq
from mlxq.device.threads import free_streams_at_exit
from mlxq.server.engine import Engine


@contextmanager
def serving(model, **settings):
    """The server's URL."""
    url, done, own, step = Future(), threading.Event(), [], Engine._step

    def interrupt_when_done(engine):
        if done.is_set() and threading.current_thread() in own:
            raise KeyboardInterrupt
        step(engine)

    def ready(address):
        own.append(threading.current_thread())
        url.set_result(address)

    with (
        patch.object(Engine, "_step", interrupt_when_done),
        ThreadPoolExecutor(1, "", free_streams_at_exit) as pool,
    ):
        server = pool.submit(mlxq.serve, model, port=0, on_ready=ready, **settings)
        server.add_done_callback(lambda _: url.done() or url.set_exception(server.exception()))
        try:
            yield url.result()
        finally:
            done.set()


def client_of(url, key="unused"):
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=60)
