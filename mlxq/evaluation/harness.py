"""A model as lm-evaluation-harness sees it. Importing this needs the extra `tasks`."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from mlxq.corpus.chat import chat_text, opening_tokens, text_tokens
from mlxq.errors import MlxqError
from mlxq.evaluation.completion import Prompt
from mlxq.progress import notice
from mlxq.upstream.harness import TokenScoringLM
from mlxq.wording import argument

Pair = tuple[list[int], list[int]]
"""The tokens of a context, and of its continuation."""

Score = Callable[[Sequence[Pair]], list[tuple[float, bool]]]
"""Gives each continuation's log-probability, and whether greedy decoding would write it."""

Complete = Callable[[Sequence[Prompt]], list[str]]


class Harness(TokenScoringLM):
    """Turns the harness's requests into tokens, of which the model reads at most `length` at once."""

    def __init__(self, tokenizer: Any, length: int, score: Score, complete: Complete) -> None:
        super().__init__()
        self._tokenizer, self._length, self._score, self._complete = tokenizer, length, score, complete
        self._opening = opening_tokens(tokenizer)

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if (bos := self._tokenizer.bos_token_id) is None else bos

    @property
    def tokenizer_name(self) -> str:
        return "mlxq"  # a part of the key of a cache that is not used

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is False:
            return self._tokenizer.encode(string, add_special_tokens=False)
        return text_tokens(self._tokenizer, string, self._opening)

    def apply_chat_template(self, chat_history: list[Any], add_generation_prompt: bool = True) -> str:
        # A task expects the answer next, so the model is not to reason first.
        variables = {"enable_thinking": False, "continue_final_message": not add_generation_prompt}
        return chat_text(self._tokenizer, chat_history, None, variables, reply=add_generation_prompt)

    def _fitted(self, context: list[int], following: int) -> list[int]:
        """The end of `context` that leaves room for `following` tokens."""
        remedy = f"Give a larger {argument('context')}, if the model has room."
        if (room := self._length + 1 - following) < 1:
            raise MlxqError(f"An answer of {following:,} tokens does not fit in {self._length:,}. {remedy}")
        if len(context) > room:
            notice(f"Questions that do not fit in {self._length:,} tokens lose their start. {remedy}")
        return context[-room:] or [self.prefix_token_id]

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm)

    def score_tokens(self, pairs: list[Pair]) -> list[tuple[float, bool]]:
        return self._score([(self._fitted(context, len(answer)), answer) for context, answer in pairs])

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = True) -> list[float]:
        def pairs(text: str) -> list[Pair]:
            ids = self.tok_encode(text)
            windows = get_rolling_token_windows(ids, self.prefix_token_id, self._length, context_len=1)
            return list(map(make_disjoint_window, windows))

        documents = [pairs(request.args[0]) for request in requests]
        scores = [score for score, _ in self._score([pair for document in documents for pair in document])]
        return [sum(scores[a:b]) for a, b in pairwise(accumulate(map(len, documents), initial=0))]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = True) -> list[str]:
        prompts = []
        for context, given in (request.args for request in requests):
            options = normalize_gen_kwargs(given)
            sampling = {name: options[name] for name in ("top_p", "top_k", "min_p") if name in options}
            prompts.append(
                Prompt(
                    self._fitted(self.tok_encode(context), options["max_gen_toks"]),
                    options["max_gen_toks"],
                    [stop for stop in options["until"] if stop],
                    {"temp": options.get("temperature", 0.0), **sampling},
                )
            )
        return self._complete(prompts)
