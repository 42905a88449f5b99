"""The loop that writes all clients' replies. It runs in the thread that loaded the model."""

import logging
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from threading import Event as Signal
from typing import Any

import mlx.core as mx
from mlx_lm.generate import BatchGenerator
from mlx_lm.models.cache import KVCache, LRUPromptCache

from mlxq.replies.decoding import token_steps
from mlxq.replies.events import Event
from mlxq.replies.writer import ReplyWriter, Task
from mlxq.runtime.drafting import cut_back
from mlxq.runtime.loading import Loaded, is_batchable
from mlxq.runtime.settings import Settings
from mlxq.server.errors import ApiError
from mlxq.wording import summary

MOST_WAITING = 256
_MOST_RUNNING = 32
_CACHED_PROMPTS = 10
_IDLE_SECONDS = 0.25

log = logging.getLogger("mlxq.requests")


@dataclass(eq=False)
class Job:
    task: Task
    deliver: Callable[[list[Event] | ApiError], None]
    """Called in the engine's thread."""
    checkpoints: Sequence[int] = ()
    """Lengths of the prompt at which to save a cache that cannot be cut back later."""
    num_draft_tokens: int | None = None
    is_abandoned: bool = False
    cached_tokens: int = 0
    written_tokens: int = 0


Step = tuple[Job, int, mx.array]
"""A job's next token, and the log-probabilities that it was drawn from."""

Keep = Callable[[list[int], list[Any]], None]
"""Given some tokens, and a cache that holds them."""


class _Batch:
    """Many replies at once."""

    capacity = _MOST_RUNNING

    def __init__(self, loaded: Loaded, keep: Keep) -> None:
        step = loaded.memory.demand.step
        self._generator = BatchGenerator(
            loaded.model, completion_batch_size=self.capacity, prefill_step_size=step
        )
        self._keep, self._jobs = keep, dict[int, Job]()

    def add(self, job: Job, writer: ReplyWriter, cache: list[Any]) -> None:
        tokens, known = job.task.prompt.tokens, job.cached_tokens
        bounds = [known, *(place for place in job.checkpoints if place > known), len(tokens)]
        segments = [tokens[start:end] for start, end in pairwise(bounds)]
        # The writer ends each reply, so the generator is given a limit that it never reaches.
        (number,) = self._generator.insert_segments(
            [segments],
            [job.task.max_tokens + 1],
            [cache],
            [tokens[:known]],
            [writer.sampler],
            [writer.processors],
        )
        self._jobs[number] = job

    def step(self) -> Iterator[Step]:
        reading, writing = self._generator.next()
        for read in reading:
            job = self._jobs[read.uid]
            if job.cached_tokens + read.progress[0] in job.checkpoints:
                self._save(read.uid)
        return ((self._jobs[one.uid], one.token, one.logprobs) for one in writing)

    def _save(self, number: int) -> None:
        cache, tokens = self._generator.extract_cache([number])[number]
        self._keep(list(tokens), cache)

    def remove(self, job: Job) -> None:
        (number,) = (number for number, other in self._jobs.items() if other is job)
        if job.written_tokens:
            self._save(number)
        self._generator.remove([number])
        del self._jobs[number]

    def close(self) -> None:
        self._generator.close()


class _AbandonedError(Exception):
    """Ends the reading of a prompt whose client has left."""


class _Single:
    """One reply at a time: with a draft model, a quantized KV cache, or caches that mlx-lm cannot merge."""

    capacity = 1

    def __init__(self, loaded: Loaded, settings: Settings, keep: Keep) -> None:
        self._loaded, self._settings, self._keep = loaded, settings, keep
        self._current: tuple[Job, ReplyWriter, list[Any], Generator[Any, None, None]] | None = None

    def add(self, job: Job, writer: ReplyWriter, cache: list[Any]) -> None:
        def go_on(done: int, total: int) -> None:
            if job.is_abandoned:
                raise _AbandonedError

        settings = self._settings | {
            "num_draft_tokens": job.num_draft_tokens or self._settings["num_draft_tokens"]
        }
        unread = job.task.prompt.tokens[job.cached_tokens :]
        self._current = job, writer, cache, token_steps(self._loaded, writer, unread, cache, settings, go_on)

    def step(self) -> Iterator[Step]:
        assert self._current
        job, *_, steps = self._current
        with suppress(_AbandonedError):
            token, logprobs, *_ = next(steps)
            yield job, token, logprobs

    def remove(self, job: Job) -> None:
        assert self._current
        _, writer, cache, _ = self._current
        self.close()
        tokens = job.task.prompt.tokens
        if writer.tokens:
            is_drafted = self._loaded.draft is not None
            self._keep(
                tokens[: cut_back(cache, len(tokens))] if is_drafted else tokens + writer.tokens, cache
            )

    def close(self) -> None:
        if self._current:
            self._current[-1].close()
        self._current = None


class Engine:
    """Any thread may `submit`. Jobs start in their order, each when the memory has room for its cache."""

    def __init__(self, loaded: Loaded, settings: Settings) -> None:
        self._loaded, self._settings = loaded, settings
        self._waiting: deque[Job] = deque()
        self._arrival = Signal()
        self._batches = loaded.draft is None and settings["kv_bits"] is None and is_batchable(loaded.model)
        self.wants_checkpoints = self._batches and any(type(c) is not KVCache for c in loaded.new_cache(None))
        self._reset()

    def _reset(self) -> None:
        self._running: dict[Job, ReplyWriter] = {}
        self._caches = LRUPromptCache(_CACHED_PROMPTS)
        loaded, settings = self._loaded, self._settings
        self._decoder = _Batch(loaded, self._keep) if self._batches else _Single(loaded, settings, self._keep)

    def submit(self, job: Job) -> None:
        if sum(not other.is_abandoned for other in tuple(self._waiting)) >= MOST_WAITING:
            raise ApiError(f"{MOST_WAITING} requests are waiting already. Try again later.", status=503)
        self._waiting.append(job)
        self._arrival.set()

    def _demand(self, tasks: list[Task]) -> int:
        """A batch pads every cache to the longest."""
        memory = self._loaded.memory
        prompt = max((len(task.prompt.tokens) for task in tasks), default=0)
        reply = max((memory.planned(task.max_tokens) for task in tasks), default=0)
        return len(tasks) * memory.demand(prompt, prompt + reply)

    def _trim_caches(self, tasks: list[Task]) -> None:
        self._caches.trim_to(n_bytes=self._loaded.memory.room - self._demand(tasks))

    def _keep(self, tokens: list[int], cache: list[Any]) -> None:
        if tokens:
            self._caches.insert_cache(None, tokens, cache)
            self._trim_caches([job.task for job in self._running])

    def _start(self, job: Job, tasks: list[Task]) -> None:
        tokens = job.task.prompt.tokens
        cache, unread = self._caches.fetch_nearest_cache(None, tokens)
        if not unread:  # the last token must be left to read, since its logits start the reply
            cache, unread = self._caches.fetch_nearest_cache(None, tokens[:-1]) if tokens[:-1] else (None, [])
            unread = [*unread, tokens[-1]]
        job.cached_tokens = len(tokens) - len(unread)
        self._trim_caches(tasks)
        writer = ReplyWriter(self._loaded.tokenizer, job.task)
        self._decoder.add(job, writer, cache or self._loaded.new_cache(None))
        self._running[job] = writer

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self._decoder.capacity:
            tasks = [job.task for job in [*self._running, self._waiting[0]]]
            if (
                self._running
                and self._demand(tasks) > self._loaded.memory.room
                and not self._waiting[0].is_abandoned
            ):
                return
            if not (job := self._waiting.popleft()).is_abandoned:
                try:
                    if not self._running:
                        self._loaded.memory.make_room(self._demand(tasks))
                    self._start(job, tasks)
                except Exception as error:
                    job.deliver(_failure(error))

    def _finish(self, job: Job) -> None:
        del self._running[job]
        self._decoder.remove(job)

    def _step(self) -> None:
        for job in [job for job in self._running if job.is_abandoned]:
            self._finish(job)
        self._admit()
        for job, token, logprobs in list(self._decoder.step()) if self._running else ():
            job.written_tokens += 1
            try:
                job.deliver(self._running[job].add(token, logprobs))
            except Exception as error:  # the other replies go on
                job.deliver(_failure(error))
                job.is_abandoned = True
            if self._running[job].has_ended:
                self._finish(job)

    def run(self, is_open: Callable[[], bool]) -> None:
        """After a failure, such as a lack of memory, the running requests get an error and the rest go on."""
        with self._loaded.running():
            try:
                while is_open():
                    if not (self._running or self._waiting):
                        self._arrival.wait(_IDLE_SECONDS)
                        self._arrival.clear()
                    try:
                        self._step()
                    except Exception as error:
                        failure = _failure(error)
                        for job in self._running:
                            job.deliver(failure)
                        self._decoder.close()
                        self._reset()
                        mx.clear_cache()
            finally:
                for job in [*self._running, *self._waiting]:
                    job.deliver(ApiError("The server is stopping.", status=503))
                self._decoder.close()


def _failure(error: Exception) -> ApiError:
    log.warning("Generation failed: %s", summary(error))
    return ApiError(f"Generation failed: {summary(error)}", status=500)
