"""The server's generation thread: mlx-lm's, given one model and made to outlast a failure."""

import logging
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any
from weakref import WeakSet

import mlx.core as mx
from mlx_lm.models.cache import LRUPromptCache, make_prompt_cache
from mlx_lm.server import ModelDescription, ModelProvider, ResponseGenerator

from mlxq.device.threads import free_streams_at_exit
from mlxq.runtime.drafting import cut_back
from mlxq.runtime.loading import Loaded, is_batchable
from mlxq.runtime.requests import Refusal
from mlxq.wording import summary

_CACHED_PROMPTS = 10

log = logging.getLogger("mlxq.requests")


class OneModel(ModelProvider):
    """Answers to any model name. mlx-lm's own provider would download whatever a request names."""

    def __init__(self, arguments: Namespace, load: Callable[[], Loaded]) -> None:
        super().__init__(arguments)
        self._open = load
        self.ready: Future[tuple[str, int, int | None]] = Future()
        """The model's name, the width of its logits and its context, once it is loaded."""

    def load_default(self) -> None:
        """Runs in the generation thread: MLX computes a lazy array only in the thread that made it."""
        if self.ready.done():
            return
        free_streams_at_exit()
        try:
            loaded = self._open()
            self.model, self.tokenizer, self.draft_model = loaded.model, loaded.tokenizer, loaded.draft
            self.model_key = (loaded.name, None, None)
            cache = make_prompt_cache(self.model)
            self.is_batchable = loaded.draft is None and is_batchable(self.model)
            vocabulary = self.model(mx.zeros((1, 1), mx.int32), cache=cache).shape[-1]
        except Exception as error:
            self.ready.set_exception(error)
        else:
            self.ready.set_result((loaded.name, vocabulary, loaded.context))

    def load(self, *names: str | None) -> tuple[Any, Any]:
        return self.model, self.tokenizer


class _PromptCache(LRUPromptCache):
    def __init__(self, provider: OneModel) -> None:
        super().__init__(_CACHED_PROMPTS)
        self._provider, self._prompt_length = provider, 0

    def fetch_nearest_cache(self, model: Any, tokens: list[int]) -> tuple[Any, list[int]]:
        """Always leaves a token to read. mlx-lm's leaves none of a prompt that it holds whole, and fails."""
        self._prompt_length = len(tokens)
        cache, rest = super().fetch_nearest_cache(model, tokens)
        if rest:
            return cache, rest
        cache, rest = super().fetch_nearest_cache(model, tokens[:-1]) if tokens[:-1] else (None, [])
        return cache, [*rest, tokens[-1]]

    def insert_cache(self, model: Any, tokens: list[int], prompt_cache: list[Any], **options: Any) -> None:
        if self._provider.draft_model is not None:  # then requests run one at a time
            tokens = tokens[: cut_back(prompt_cache, self._prompt_length)]
        if tokens:
            super().insert_cache(model, tokens, prompt_cache, **options)


class Generator(ResponseGenerator):
    def __init__(self, provider: OneModel) -> None:
        self._started: WeakSet[Any] = WeakSet()
        """The queues of the requests that the thread has taken."""
        super().__init__(provider, _PromptCache(provider))

    def read(self, request: Any, template_options: dict[str, Any] | None) -> int:
        """Count `request`'s tokens, and keep them. In the client's thread, a refusal waits for nobody."""
        options = Namespace(chat_template_kwargs=template_options)
        try:
            request.tokenized = super()._tokenize(self.model_provider.tokenizer, request, options)
        except Exception as error:  # a template may raise anything
            raise Refusal(f"The model's chat template cannot take this request: {summary(error)}") from error
        return len(request.tokenized[0])

    def _tokenize(self, tokenizer: Any, request: Any, args: Any) -> Any:
        return request.tokenized

    def generate(self, request: Any, generation_args: Any, **options: Any) -> Any:
        # Requests that name different models would not share a batch.
        generation_args.model = ModelDescription("", "", "")
        return super().generate(request, generation_args, **options)

    def _next_request(self, timeout: float | None = None) -> Any:
        if request := super()._next_request(timeout):
            self._started.add(request[0])
        return request

    def _run_generate(self) -> None:
        """After a failure, such as a lack of memory, end the running requests and go on with the rest."""
        while not self._stop:
            try:
                self._generate()
            except Exception as error:
                log.exception("Generation failed (%s). The running requests get an error.", summary(error))
                for queue in list(self._started):
                    queue.put(RuntimeError(summary(error)))
                self._started.clear()
                self.prompt_cache = _PromptCache(self.model_provider)
            mx.clear_cache()
