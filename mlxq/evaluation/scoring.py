"""Figures from a model's predictions: how far they are from the source's, and how likely a text is."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TypedDict

import mlx.core as mx
import numpy as np

from mlxq.device.kernels import cpu_kernels, probabilities
from mlxq.errors import MlxqError
from mlxq.evaluation.divergence import kl_divergence
from mlxq.evaluation.predictions import OnShare, Predictions, Predictor
from mlxq.progress import Progress
from mlxq.source.opening import LazyModel

_FIRST_SPAN = 512
_RUNS = 8
"""The parts of a lone window that stand for windows in its standard error."""


class Span(TypedDict):
    start: int
    end: int
    """The positions `start` to `end - 1` of every window."""
    kl: float
    kl_stderr: float


class Figures(TypedDict):
    tokens: int
    context: int
    """The tokens of the longest window."""
    kl: float
    """The mean of KL(source || quantized), in nats a token."""
    kl_stderr: float
    kl_p99: float
    top1: float
    perplexity: float
    source_perplexity: float
    router_agreement: float | None
    """The share of the source's choices of expert that the folder also makes."""
    kl_by_position: list[Span] | None


@dataclass
class _Tally:
    tokens: list[np.ndarray] = field(default_factory=list)
    """Pieces [4, rows]: KL, whether the top tokens agree, and both log-probabilities of the next token."""
    same_experts: int = 0
    experts: int = 0

    def add(self, source: Predictions, other: Predictions, following: mx.array) -> None:
        start = 0
        with cpu_kernels():
            for ours, theirs in zip(source.logits(), other.logits(), strict=True):
                (p, log_p), (_, log_q) = probabilities(ours), probabilities(theirs)
                chosen = mx.arange(len(p)), following[start : start + len(p)]
                same = ours.argmax(-1) == theirs.argmax(-1)
                kl = kl_divergence(p, log_p, log_q)
                self.tokens.append(np.array(mx.stack([kl, same, log_p[chosen], log_q[chosen]])))
                start += len(p)
        for path, routes in source.routes.items():
            for ours, theirs in zip(routes, other.routes[path], strict=True):
                self.same_experts += int((ours[..., None] == theirs[..., None, :]).any(-1).sum())
                self.experts += ours.size


def _mean(windows: Sequence[np.ndarray]) -> tuple[float, float]:
    """The mean and its standard error. Nearby tokens are not independent, so windows are the samples."""
    every = np.concatenate(windows)
    parts = windows if len(windows) > 1 else np.array_split(every, min(_RUNS, len(every)))
    means = np.array([part.mean() for part in parts])
    return float(every.mean()), float(means.std(ddof=1) / len(means) ** 0.5) if len(means) > 1 else 0.0


def _by_position(windows: Sequence[np.ndarray]) -> list[Span]:
    """Spans that double in length. The last one takes a remainder too short to stand alone."""
    length = len(windows[0])
    edges, edge = [0], min(_FIRST_SPAN, 1 << max(0, length.bit_length() - 3))
    while edge * 1.25 <= length:
        edges.append(edge)
        edge *= 2
    spans = []
    for start, end in pairwise([*edges, length]):
        kl, error = _mean([window[start:end] for window in windows])
        spans.append(Span(start=start, end=end, kl=kl, kl_stderr=error))
    return spans


def _figures(name: str, tally: _Tally, lengths: Sequence[int], by_position: bool) -> Figures:
    kl, same, *likelihoods = np.concatenate(tally.tokens, axis=1).astype(float)
    if not np.isfinite(kl).all():
        culprit = name if not np.isnan(likelihoods[0]).any() else "The source"
        raise MlxqError(f"{culprit} gives logits that are not finite, so it has no KL. Check its weights.")
    ends = np.cumsum(lengths)
    windows = np.split(kl, ends[:-1])
    # A window's last token has none after it.
    source_perplexity, perplexity = (float(np.exp(-np.delete(row, ends - 1).mean())) for row in likelihoods)
    mean, error = _mean(windows)
    return Figures(
        tokens=len(kl),
        context=max(lengths),
        kl=mean,
        kl_stderr=error,
        kl_p99=float(np.quantile(kl, 0.99)),
        top1=float(same.mean()),
        perplexity=perplexity,
        source_perplexity=source_perplexity,
        router_agreement=tally.same_experts / tally.experts if tally.experts else None,
        kl_by_position=_by_position(windows) if by_position else None,
    )


def _part(step: OnShare, number: int, parts: int) -> OnShare:
    return lambda share: step((number + share) / parts)


def divergences(
    predictor: Predictor,
    source: LazyModel,
    models: Mapping[str, LazyModel],
    windows: Sequence[Sequence[int]],
    by_position: bool,
    progress: Progress,
) -> dict[str, Figures]:
    """Each model's figures. The source runs once, and one other model's outputs are held beside its own."""
    predictor.check(max(map(len, windows)))
    tallies = {name: _Tally() for name in models}
    groups = predictor.groups(windows)
    passes, done = len(groups) * (len(models) + 1), 0

    def read(lazy: LazyModel, some: Sequence[Sequence[int]]) -> Predictions:
        nonlocal done
        outputs = predictor.read(lazy, some, lambda share: progress("Scoring", done + share, passes))
        done += 1
        return outputs

    for some in (windows[group] for group in groups):
        following = mx.array(np.concatenate([np.roll(window, -1) for window in some]))
        reference = read(source, some)
        for name, lazy in models.items():
            with predictor.budget.enforced():
                tallies[name].add(reference, read(lazy, some), following)
        del reference
    return {name: _figures(name, t, list(map(len, windows)), by_position) for name, t in tallies.items()}


def log_likelihoods(
    predictor: Predictor, lazy: LazyModel, pairs: Sequence[tuple[list[int], list[int]]], step: OnShare
) -> list[tuple[float, bool]]:
    """For each context and continuation: the latter's log-probability, and whether it is the greedy one."""
    # The one-token answers to a question share their input, which is read once.
    asked: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for i, (context, answer) in enumerate(pairs):
        if answer:
            asked[tuple(context + answer)[:-1]].append(i)
    sequences = sorted(asked, key=len)
    totals, misses = np.zeros(len(pairs)), np.zeros(len(pairs), int)
    groups = predictor.groups(sequences)
    for number, some in enumerate(sequences[group] for group in groups):
        kept = [max(len(pairs[i][1]) for i in asked[sequence]) for sequence in some]
        rows, tokens, owners = np.array(
            [
                (end - len(pairs[i][1]) + offset, token, i)
                for sequence, end in zip(some, np.cumsum(kept), strict=True)
                for i in asked[sequence]
                for offset, token in enumerate(pairs[i][1])
            ]
        ).T
        outputs = predictor.read(lazy, some, _part(step, number, len(groups)), kept)
        start = 0
        with predictor.budget.enforced(), cpu_kernels():
            for logits in outputs.logits():
                here = (start <= rows) & (rows < start + len(logits))
                at = mx.array(rows[here] - start), mx.array(tokens[here])
                np.add.at(totals, owners[here], np.array(probabilities(logits)[1][at]))
                np.add.at(misses, owners[here], np.array(logits.argmax(-1)[at[0]] != at[1]))
                start += len(logits)
        del outputs
    return list(zip(totals.tolist(), (misses == 0).tolist(), strict=True))
