"""OpenAI's routes: chat completions, completions and models."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from mlxq.replies.events import End, Event
from mlxq.server.access import Access
from mlxq.server.engine import Engine, Job
from mlxq.server.errors import ApiError
from mlxq.server.responses import Completion
from mlxq.server.schema import ChatRequest, TextRequest, parsed
from mlxq.server.tasks import Served
from mlxq.upstream.http import ImpatientConnection
from mlxq.wording import summary

_KEEP_ALIVE_SECONDS = 10

Inbox = asyncio.Queue[list[Event] | ApiError]


async def _body(request: Request, limit: int) -> bytes:
    too_long = ApiError(f"The request is over the limit of {limit:,} bytes. Shorten the prompt.", status=413)
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_long
    data = bytearray()
    try:
        async with asyncio.timeout(ImpatientConnection.seconds):
            async for piece in request.stream():
                data += piece
                if len(data) > limit:
                    raise too_long
    except (TimeoutError, ClientDisconnect):
        raise ApiError("The rest of the request did not come in time.", status=408) from None
    return bytes(data)


async def _watch(request: Request, job: Job, inbox: Inbox) -> None:
    """Stop the job when its client leaves, or once it has had its answer."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    job.is_abandoned = True
    inbox.put_nowait(ApiError("The client has left."))


async def _events(request: Request, job: Job, inbox: Inbox) -> AsyncGenerator[list[Event], None]:
    """The job's events as they come, and an empty list now and then while there are none."""
    watcher, events = asyncio.create_task(_watch(request, job, inbox)), list[Event]()
    try:
        while not (events and isinstance(events[-1], End)):
            try:
                async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
                    found = await inbox.get()
            except TimeoutError:
                found = []
            if isinstance(found, ApiError):
                raise found
            yield (events := found)
    finally:
        job.is_abandoned = True
        watcher.cancel()


def _data(value: Any) -> str:
    return f"data: {json.dumps(value)}\n\n"


async def _stream(
    completion: Completion, batches: AsyncGenerator[list[Event], None], with_usage: bool
) -> AsyncIterator[str]:
    try:
        async with aclosing(batches):
            async for events in batches:
                yield _data(completion.chunk(events)) if events else ": working\n\n"
    except ApiError as error:
        yield _data(error.body())
        return
    yield _data(completion.usage_chunk()) * with_usage + "data: [DONE]\n\n"


async def _complete(
    served: Served, engine: Engine, kind: type[ChatRequest | TextRequest], request: Request
) -> Response:
    data, inbox, loop = await _body(request, served.most_bytes), Inbox(), asyncio.get_running_loop()

    def deliver(found: list[Event] | ApiError) -> None:
        with suppress(RuntimeError):  # the server has stopped
            if found:
                loop.call_soon_threadsafe(inbox.put_nowait, found)

    def prepare() -> tuple[ChatRequest | TextRequest, Job]:
        job = Job(served.task(asked := parsed(kind, data)), deliver, num_draft_tokens=asked.num_draft_tokens)
        if engine.wants_checkpoints and isinstance(asked, ChatRequest):
            job.checkpoints = served.checkpoints(asked, job.task.prompt.tokens)
        return asked, job

    asked, job = await run_in_threadpool(prepare)
    engine.submit(job)
    completion, batches = Completion(served, asked, job), _events(request, job, inbox)
    if asked.stream:
        chunks = _stream(completion, batches, asked.stream_options.include_usage)
        return StreamingResponse(
            chunks, media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
        )
    return JSONResponse(completion.whole([event async for events in batches for event in events]))


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        if request.method == "OPTIONS":
            return Response(status_code=204)
        message = "There is no such route. Post to /v1/chat/completions or /v1/completions."
        error = ApiError(message, status=error.status_code)
    return (error if isinstance(error, ApiError) else ApiError(summary(error), status=500)).response()


def application(served: Served, engine: Engine, access: Access) -> Starlette:
    model = {"id": served.name, "object": "model", "created": int(time.time()), "owned_by": "mlxq"}
    chat, text = (partial(_complete, served, engine, kind) for kind in (ChatRequest, TextRequest))
    routes = [
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route("/chat/completions", chat, methods=["POST"]),
        Route("/v1/completions", text, methods=["POST"]),
        Route("/v1/models", lambda _: JSONResponse({"object": "list", "data": [model]})),
        Route("/v1/models/{name:path}", lambda _: JSONResponse(model)),
        Route("/health", lambda _: JSONResponse({"status": "ok"})),
    ]
    handlers = dict.fromkeys((ApiError, HTTPException, Exception), _refuse)
    return Starlette(routes=routes, middleware=access.middleware(), exception_handlers=handlers)
