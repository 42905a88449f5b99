"""A chat that reads each token once."""

from collections.abc import Mapping, Sequence
from typing import Any

from mlx_lm.models.cache import can_trim_prompt_cache, trim_prompt_cache

from mlxq.corpus.chat import TemplateError
from mlxq.errors import MlxqError
from mlxq.replies.decoding import OnText, Reply, Transcript, decode, most_tokens, seeded
from mlxq.replies.prompts import Prompt, Schema, chat_prompt, check_text
from mlxq.replies.sampling import default_sampling
from mlxq.replies.writer import Task
from mlxq.runtime.drafting import cut_back
from mlxq.runtime.loading import Loaded
from mlxq.runtime.settings import Settings
from mlxq.source.opening import OpenedModel
from mlxq.wording import argument, command


def next_prompt(
    model: Loaded | OpenedModel,
    messages: Sequence[Mapping[str, str]],
    variables: Mapping[str, Any],
    schema: Schema = None,
) -> Prompt:
    try:
        return chat_prompt(model.tokenizer, messages, variables, schema=schema)
    except TemplateError as cause:
        raise MlxqError(
            f"The chat template of {model.name} failed: {cause}. Try without {argument('system_prompt')}, "
            f"or use {command('generate', ignore_chat_template=True)}."
        ) from cause


class Conversation:
    """What `mlxq.chat` returns. `messages` is the history, and may be edited between turns."""

    def __init__(
        self,
        loaded: Loaded,
        settings: Settings,
        system_prompt: str | None,
        template_options: Mapping[str, Any],
    ) -> None:
        if not loaded.tokenizer.has_chat_template:
            raise MlxqError(
                f"{loaded.name} has no chat template. Use {command('generate')}, or an instruct model."
            )
        self._loaded, self._settings, self._template_options = loaded, settings, template_options
        self._opening = [] if system_prompt is None else [{"role": "system", "content": system_prompt}]
        self._sampling, self._random = default_sampling(loaded.generation, settings), seeded(settings)
        self._cache: list[Any] = []
        self._cached: list[int] = []
        self.messages = list(self._opening)

    def __repr__(self) -> str:
        return f"<Conversation with {self._loaded.name}: {len(self.messages)} messages>"

    def reset(self) -> None:
        """Forget everything but the system prompt."""
        self.messages = list(self._opening)

    def say(self, text: str, *, on_text: OnText | None = None, on_reasoning: OnText | None = None) -> Reply:
        """Add a message and the model's reply. After Ctrl-C the history keeps what was said until then."""
        check_text(text)
        question = {"role": "user", "content": text}
        loaded, settings, transcript = self._loaded, self._settings, Transcript(on_text, on_reasoning)
        prompt = next_prompt(loaded, [*self.messages, question], self._template_options)
        length = len(prompt.tokens)
        task = Task(prompt, most_tokens(loaded, length, settings), self._sampling, self._random)
        try:
            known = self._rewind(prompt.tokens)
            loaded.memory.make_room(
                loaded.memory.demand(length, length + loaded.memory.planned(task.max_tokens))
            )
            reply = decode(loaded, task, settings, transcript, self._cache, known)
        except KeyboardInterrupt:
            if transcript.text:
                self.messages += [question, transcript.message()]
            raise
        self.messages += [question, transcript.message()]
        self._cached = [*prompt.tokens, *reply.tokens]
        if loaded.draft is not None:
            self._cached = prompt.tokens[: cut_back(self._cache, length)]
        return reply

    def _rewind(self, prompt: list[int]) -> int:
        """Cut the cache back to what it shares with `prompt`, and give that length.

        A template may rewrite earlier turns, to drop their reasoning for one, so tokens are compared.
        """
        # An interruption can leave the layers at different lengths, so only a finished turn is trusted.
        cached, self._cached = self._cached, []
        known = 0
        while known < min(len(cached), len(prompt) - 1) and cached[known] == prompt[known]:
            known += 1
        if known and known == len(cached):
            return known
        if known and can_trim_prompt_cache(self._cache):
            trim_prompt_cache(self._cache, len(cached) - known)
            return known
        self._cache = self._loaded.new_cache(self._settings["max_kv_size"])
        return 0
