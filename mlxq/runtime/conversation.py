"""A chat that reads each token once."""

from collections.abc import Mapping
from typing import Any

from mlx_lm.models.cache import can_trim_prompt_cache, trim_prompt_cache

from mlxq.errors import MlxqError
from mlxq.runtime.decoding import OnText, Reply, chat_tokens, check_text, decode, limited
from mlxq.runtime.drafting import cut_back
from mlxq.runtime.loading import Loaded
from mlxq.runtime.settings import Settings
from mlxq.wording import command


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
        self._cache: list[Any] = []
        self._cached: list[int] = []
        self.messages = list(self._opening)

    def __repr__(self) -> str:
        return f"<Conversation with {self._loaded.name}: {len(self.messages)} messages>"

    def reset(self) -> None:
        """Forget everything but the system prompt."""
        self.messages = list(self._opening)

    def say(self, text: str, *, on_text: OnText | None = None) -> Reply:
        """Add a message and the model's reply. After Ctrl-C the history keeps what was said until then."""
        check_text(text)
        question = {"role": "user", "content": text}
        prompt = chat_tokens(self._loaded, [*self.messages, question], self._template_options)
        settings, pieces = limited(self._loaded, len(prompt), self._settings), list[str]()

        def collect(piece: str) -> None:
            pieces.append(piece)
            if on_text:
                on_text(piece)

        try:
            known = self._rewind(prompt)
            reply = decode(self._loaded, prompt[known:], settings, collect, self._cache)
        except KeyboardInterrupt:
            if pieces:
                self.messages += [question, {"role": "assistant", "content": "".join(pieces)}]
            raise
        self.messages += [question, {"role": "assistant", "content": reply.text}]
        self._cached = [*prompt, *reply.tokens]
        if self._loaded.draft is not None:
            self._cached = prompt[: cut_back(self._cache, len(prompt))]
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
