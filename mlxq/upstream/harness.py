"""The private method by which lm-evaluation-harness asks for scores. It needs the extra `tasks`."""

from abc import abstractmethod
from typing import Any

from lm_eval.api.model import TemplateLM


class TokenScoringLM(TemplateLM):
    @abstractmethod
    def score_tokens(self, pairs: list[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        """For each continuation: its log-probability, and whether it is the greedy one."""

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        return self.score_tokens([(context, answer) for _, context, answer in requests])
