"""The search for a config, a tie and an arrangement of tensors under which every weight fits its module."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxq.errors import MlxqError
from mlxq.source.architecture import model_builder, sanitize
from mlxq.source.facts import Config, text_config
from mlxq.source.translation import names
from mlxq.source.translation.differences import Difference, differences
from mlxq.source.translation.misfits import Misfit
from mlxq.source.translation.names import Shapes, TensorRule, Tensors
from mlxq.source.translation.settings import TIE, Resolved, fields_read, resolve, respell, retyped, with_tie
from mlxq.source.translation.ties import Same, Tie, ties
from mlxq.wording import command, summary

_LEFTOVERS = re.compile(
    r"(inv_freq|(cos|sin)_cached|masked_bias|causal_mask|\.(attn|attention)\.bias|position_ids)$"
    r"|\._extra_state$|\.[kv]_scale$|^v_head\."
)
"""Buffers that every loader computes anew, and what trainers leave behind. transformers skips them too."""

_MLX_NAMES = re.compile(r"switch_(mlp|glu)|embed_q\.|\.experts\.down_proj\.weight$")
"""Only MLX's own conversions have them."""


def _shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in tree_flatten(model.parameters())}


@dataclass(frozen=True)
class Translation:
    """A config for mlx-lm, and the way from the checkpoint's tensors to that model's weights."""

    config: Config
    tie: Tie
    steps: dict[str, TensorRule]
    """What `sanitize()` is given, by name."""
    constants: re.Pattern[str] | None = None
    """Parameters that mlx-lm has and the checkpoint's model lacks. A bias gets zeros, a weight ones."""
    notes: tuple[str, ...] = ()
    differences: tuple[Difference, ...] = ()
    spare_biases: bool = False
    """Whether a bias with no place in the model is left out. AutoGPTQ gives every layer one, of zeros."""

    def correct(self, model: nn.Module) -> nn.Module:
        """`model`, newly built by mlx-lm, changed to compute what transformers does."""
        for difference in self.differences:
            if difference.correct:
                difference.correct(model)
        return model.eval()

    def weights(self, model: nn.Module, tensors: Tensors) -> dict[str, mx.array]:
        """The lazy weights for `model`, which must be new, since some `sanitize()` remove modules."""
        tensors = self.tie.apply(tensors)
        weights = sanitize(model, {name: step(tensors) for name, step in self.steps.items()})
        shapes = _shapes(model)
        predicts = any(
            count for key, count in text_config(self.config).items() if re.search("mtp|nextn", key)
        )
        last = max(names.block_index(name) or 0 for name in shapes)
        for name in weights.keys() - shapes.keys():
            beyond = predicts and (names.block_index(name) or 0) > last
            spare = self.spare_biases and name.endswith(".bias")
            if beyond or spare or _LEFTOVERS.search(name) or names.OTHER_PARTS.search(name):
                del weights[name]
        for name, shape in shapes.items():
            if name in weights:
                is_vector = weights[name].size == math.prod(shape) == max(shape, default=1)
                if is_vector and weights[name].shape != shape:
                    weights[name] = weights[name].reshape(shape)
            elif self.constants and self.constants.search(name):
                dtype = weights.get(name.rpartition(".")[0] + ".weight", weights[next(iter(weights))]).dtype
                weights[name] = mx.full(shape, name.endswith("weight"), dtype)
        return weights


class Translator:
    """Translates the checkpoint in `folder`, whose config without its quantization is `stated`."""

    def __init__(self, folder: Path, stated: Config, trust_remote_code: bool) -> None:
        self._folder, self._stated, self._config = folder, stated, retyped(stated)
        self.build = model_builder(folder, self._config, trust_remote_code)
        self._fields = fields_read(self.build, self._config)
        self._unresolved = ""

    @cached_property
    def _resolved(self) -> Resolved | None:
        if not self.build.model_class.__module__.startswith("mlx_lm."):
            return None
        try:
            return resolve(self._stated)
        except Exception as error:  # its validation has errors of its own
            self._unresolved = summary(error, 160)
            return None

    def shapes(self) -> Shapes:
        """The model's parameters, as far as the config alone decides them."""
        with suppress(MlxqError):
            return _shapes(self.build(respell(self._config, self._fields, None)[0]))
        return _shapes(self.build(respell(self._config, self._fields, self._resolved)[0]))

    def translate(self, tensors: Tensors, same: Same, format: str | None) -> Translation:
        """`tensors` are placeholders under the checkpoint's names.

        Absent keys take transformers' defaults, except in a folder that was written for mlx-lm.
        """
        from_mlx = format == "mlx" or any(map(_MLX_NAMES.search, tensors))
        readings = [self._resolved, None][:: -1 if from_mlx else 1] if self._resolved else [None]
        failures: list[Misfit] = []
        unbuilt: list[MlxqError] = []
        for resolved in readings:
            config, used = respell(self._config, self._fields, resolved)
            try:
                self.build(config)
            except MlxqError as error:
                unbuilt.append(error)
                continue
            for candidate in self._candidates(config, used, resolved, tensors, same):
                if not _shapes(model := self.build(candidate.config)):
                    raise MlxqError(
                        f"{self._folder}: the architecture {config['model_type']!r} has no language model "
                        f"that runs by itself. Use {command('export')}, which needs no architecture."
                    )
                candidate = replace(candidate, spare_biases=format == "gptq")
                try:
                    misfit = Misfit.between(candidate.weights(model, tensors), _shapes(model))
                except Exception as error:  # sanitize() counts on names and shapes that are not there
                    failures.append(Misfit(_shapes(model), error=summary(error)))
                    continue
                if not misfit.count:
                    if resolved is None and self._resolved and not from_mlx:
                        self._unresolved = "with its defaults the weights do not fit"
                    found = self._differences(config, model, tensors)
                    return replace(candidate, notes=self._notes(candidate, found), differences=found)
                failures.append(misfit)
        if not failures:
            raise unbuilt[0]
        if kinds := [k for k in self._stated.get("architectures") or () if "Classification" in str(k)]:
            raise MlxqError(
                f"{self._folder} is a classifier ({kinds[0]}), and mlx-lm runs only models that write text. "
                f"Use {command('export')}, which needs no architecture."
            )
        raise min(failures, key=lambda misfit: misfit.count).refusal(self._folder, self._stated, self._fields)

    def _candidates(
        self, config: Config, used: set[str], resolved: Resolved | None, tensors: Tensors, same: Same
    ) -> Iterator[Translation]:
        """The likeliest first: most checkpoints fit as they are."""
        constants = self._constants(config, used, resolved)
        flag = resolved.tied if resolved else text_config(config).get(TIE, config.get(TIE))
        for tie in ties(self._folder, self._stated, flag, tensors, same, lambda: self._has_head(config)):
            if tie.tied and config["model_type"] == "minicpm3":
                continue  # mlx-lm scales its logits only on the way to a head of its own
            settings = config if tie.tied is None else with_tie(config, tie.tied)
            stored = {name: array.shape for name, array in tie.apply(tensors).items()}
            yield Translation(settings, tie, names.as_stored(stored), constants)
            interleaved = config["model_type"] == "gpt_oss"
            for steps in names.arrangements(stored, _shapes(self.build(settings)), interleaved):
                yield Translation(settings, tie, steps, constants)

    def _constants(self, config: Config, used: set[str], resolved: Resolved | None) -> re.Pattern[str] | None:
        text = text_config(config)
        if (self._stated["model_type"], config["model_type"]) == ("olmo", "stablelm"):
            return re.compile(r"norm\.(weight|bias)$")
        if shared := text.get("num_kv_shared_layers"):  # mlx-lm's Gemma 3n has, and never uses, their keys
            layers = "|".join(map(str, range(text["num_hidden_layers"])[-shared:]))
            return re.compile(rf"\.({layers})\.self_attn\.(k_proj|v_proj|k_norm)\.weight$")
        flags = [key for key in resolved.defaults if "bias" in key and key not in used] if resolved else []
        unbiased = resolved and any(resolved.values.get(key) is False for key in flags)
        if self._stated["model_type"] == "glm":
            return re.compile(r"o_proj\.bias$")
        return re.compile(r"\.bias$") if unbiased else None

    def _has_head(self, config: Config) -> bool:
        """Whether mlx-lm can give this model a head of its own: a second matrix like the embedding."""
        shapes = _shapes(self.build(with_tie(config, False)))
        embedding = names.embedding_of(shapes)
        return bool(names.head_of(shapes)) or not embedding or [*shapes.values()].count(shapes[embedding]) > 1

    def _differences(self, config: Config, model: nn.Module, tensors: Tensors) -> tuple[Difference, ...]:
        if not self._resolved or self._unresolved:
            return ()
        _, used = respell(self._config, self._fields, self._resolved)
        return differences(self._resolved, self._fields, used, config, model, tensors)

    def _notes(self, candidate: Translation, found: tuple[Difference, ...]) -> tuple[str, ...]:
        """What the user is told of the translation. Refuses a model whose logits would be wrong."""
        notes = [candidate.tie.note] if candidate.tie.note else []
        if self._unresolved:
            notes.append(
                f"transformers cannot read config.json ({self._unresolved}), so absent settings take "
                "mlx-lm's defaults, and those that mlx-lm ignores are not looked for."
            )
        for difference in (difference for difference in found if not difference.correct):
            if difference.limit == 0:
                raise MlxqError(
                    f"{self._folder}: mlx-lm {difference.text}, so it would compute another model. "
                    "Use another runtime, or remove that setting from config.json if it is stale."
                )
            outcome = (
                "the context ends there" if difference.limit else "the logits may differ from transformers'"
            )
            notes.append(f"mlx-lm {difference.text}, so {outcome}.")
        return tuple(notes)
