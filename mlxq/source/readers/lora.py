"""A PEFT LoRA adapter, as the way to make each tensor that it changes. They compute what peft does."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.errors import MlxqError
from mlxq.source.readers.encoded import Encoded, QuantConfig, Tensors
from mlxq.source.tensors import Entry, read_json
from mlxq.source.translation.names import EXPERT, block_index, embedding_of, head_of
from mlxq.synonyms import common_name

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_PREFIX = "base_model.model."
_PART = re.compile(
    r"(.*?)((?:\.base_layer)*)\.(lora_(?:embedding_)?[AB]|lora_magnitude_vector|trainable_tokens_delta)"
    r"(?:\.default)?(?:\.weight|(\.bias))?"
)
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save(\.default)?)\b")
_CONTAINERS = re.compile(r"\b(model|language_model|text_model|vision_model|transformer|backbone)\.")
"""What the path of a module in transformers' memory and in its checkpoint may differ by."""

_UNMERGEABLE = "alora_invocation_tokens layer_replication use_qalora use_bdlora arrow_config kasa_config"
_CHANGES_BASE = re.compile(r"pissa|olora|corda|astra|loftq|lora_ga")
_REMEDY = "Merge it with peft's merge_and_unload(), and give the saved model."


def check(path: Path, settings: QuantConfig) -> None:
    """Refuse an adapter that is more than a sum of low-rank products on its base as published."""
    kind, start = settings.get("peft_type", "LORA"), str(settings.get("init_lora_weights")).lower()
    if kind != "LORA":
        raise MlxqError(f"{path}: mlxq merges only LoRA adapters, and peft_type is {kind}. {_REMEDY}")
    if _CHANGES_BASE.match(start):
        raise MlxqError(f"{path}: init_lora_weights {start} changed the base's own weights too. {_REMEDY}")
    for key in filter(settings.get, _UNMERGEABLE.split()):
        raise MlxqError(f"{path}: mlxq cannot merge an adapter with {key}. {_REMEDY}")


def _whole_tensors(stored: Mapping[str, Entry]) -> dict[str, str]:
    """By the base's name, those that stand in for one of its own: saved modules, embeddings and biases."""
    names = (name for name in stored if not _PART.fullmatch(name) and ".original_module." not in name)
    return {_WRAPPERS.sub("", name.removeprefix(_PREFIX)): name for name in names}


def vocabulary(stored: Mapping[str, Entry]) -> int | None:
    """The rows of the adapter's own embedding, which training may have resized."""
    name = embedding_of(whole := _whole_tensors(stored))
    return stored[whole[name]].shape[0] if name else None


@dataclass(frozen=True)
class _Factors:
    """The names of A and B, and the factor of their product."""

    a: str
    b: str
    scale: float
    experts: int = 0

    def product(self, tensors: Tensors, expert: int | slice = slice(None)) -> mx.array:
        """[outputs, inputs], with the experts first for a stack."""
        a, b = (tensors[name].astype(mx.float32).flatten(1) for name in (self.a, self.b))
        if self.experts:
            a = a.reshape(self.experts, -1, a.shape[-1])[expert]
            b = b.reshape(len(b), -1, self.experts).transpose(2, 0, 1)[expert]
        return (b * self.scale) @ a


class Merge:
    """`changed` has the tensors that the adapter in `folder` changes or adds, by the base's names.

    `entries` are the base's tensors, of which `encoded` are quantized, and `stored` the adapter's.
    """

    def __init__(
        self,
        folder: Path,
        stored: Mapping[str, Entry],
        entries: Mapping[str, Entry],
        encoded: Mapping[str, Encoded],
        model_type: object,
    ) -> None:
        self._folder, self._stored, self._entries, self._encoded = folder, stored, entries, encoded
        self._settings, self._model_type = read_json(folder / CONFIG), model_type
        self.changed: dict[str, Encoded] = {}
        self._embedding, self._head = embedding_of(entries), head_of(entries) or "lm_head.weight"
        modules: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
        for name in stored:
            if match := _PART.fullmatch(name.removeprefix(_PREFIX)):
                modules[match[1], match[2]][match[3].replace("embedding_", "") + (match[4] or "")] = name
        try:
            self._replace_whole_tensors()
            for (module, _), parts in modules.items():
                self._apply(module, parts)
        except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError, re.error) as error:
            raise self._misfit(f"its settings or tensors are malformed ({error!r})") from error
        if not self.changed:
            raise self._misfit("it holds no tensors")

    def _misfit(self, cause: str) -> MlxqError:
        return MlxqError(
            f"The adapter {self._folder.name} does not fit its base: {cause}. "
            f"Check base_model_name_or_path in {CONFIG}, or else: {_REMEDY}"
        )

    @cached_property
    def _by_bare_name(self) -> dict[str, str]:
        return {_bare(name): name for name in (*self._entries, self._head)}

    def _target(self, name: str) -> str:
        if name not in self._entries and _bare(name) not in self._by_bare_name:
            raise self._misfit(f"the base has no {name}")
        return name if name in self._entries else self._by_bare_name[_bare(name)]

    def _current(self, name: str) -> Encoded:
        if found := self.changed.get(name) or self._encoded.get(name):
            return found
        if name not in self._entries and self._embedding:  # a tied head
            return self._current(self._embedding)
        entry = self._entries[name]
        return Encoded("", entry.shape, (name,), lambda tensors: tensors[name], dtype=entry.dtype)

    def _change(self, name: str, parts: list[str], change: Callable[[mx.array, Tensors], mx.array]) -> None:
        old = self._current(name)
        self.changed[name] = Encoded(
            "with an adapter merged in",
            old.shape,
            (*old.parts, *parts),
            lambda tensors: change(old.decode(tensors).astype(mx.float32), tensors),
            dtype=old.dtype,
        )

    def _untie(self, name: str) -> None:
        """What is trained on a tied embedding alone leaves the head as it was."""
        if name == self._embedding and self._head not in self._entries:
            self.changed.setdefault(self._head, self._current(name))

    def _replace_whole_tensors(self) -> None:
        copies = tuple(f"{name}.weight" for name in self._settings.get("modules_to_save") or ())
        for path, name in _whole_tensors(self._stored).items():
            old, shape = self._current(target := self._target(path)), self._stored[name].shape
            fixed = slice(1 if target in (self._embedding, self._head) else 0, None)  # tokens may be added
            if shape[fixed] != old.shape[fixed]:
                raise self._misfit(f"{path} is {list(shape)} where the base has {list(old.shape)}")
            if path.endswith(copies) and shape == old.shape and not self._settings.get("ensure_weight_tying"):
                self._untie(target)
            self.changed[target] = Encoded(
                "from an adapter", shape, (name,), itemgetter(name), dtype=old.dtype
            )

    def _scale(self, key: str, rank: int) -> float:
        alphas = (self._settings.get("alpha_pattern") or {}).items()
        matching = (alpha for pattern, alpha in alphas if re.match(rf"(.*\.)?({pattern})$", key))
        alpha = next(matching, self._settings.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)

    def _apply(self, module: str, parts: dict[str, str]) -> None:
        if rows := parts.get("trainable_tokens_delta"):
            self._replace_rows(module.removesuffix(".token_adapter"), rows)
        elif module.endswith(".experts"):
            self._add_to_experts(module, parts["lora_A"], parts["lora_B"])
        else:
            self._add(module, parts)

    def _replace_rows(self, module: str, rows: str) -> None:
        indices: Any = self._settings["trainable_token_indices"]
        if isinstance(indices, dict):
            indices = next((indices[key] for key in indices if module.endswith(key)), [])
        target = self._target(f"{module}.weight")
        count, width = self._current(target).shape
        if self._stored[rows].shape != (len(indices), width) or not all(0 <= i < count for i in indices):
            raise self._misfit(f"trainable_token_indices do not fit {module}")

        def change(weight: mx.array, tensors: Tensors) -> mx.array:
            return mx.put_along_axis(weight, mx.array(indices)[:, None], tensors[rows].astype(mx.float32), 0)

        self._change(target, [rows], change)

    def _add(self, module: str, parts: dict[str, str]) -> None:
        target, a, b = self._target(f"{module}.weight"), parts["lora_A"], parts["lora_B"]
        (rank, *inputs), (outputs, inner, *_) = self._stored[a].shape, self._stored[b].shape
        factors, shape = _Factors(a, b, self._scale(module, rank)), self._current(target).shape
        is_conv1d = self._model_type == "gpt2" and block_index(target) is not None
        turned = is_conv1d or "lora_embedding" in a
        if (shape[::-1] if turned else shape) != (outputs, *inputs) or inner != rank:
            raise self._misfit(f"{module} is {[outputs, *inputs]} where the base has {list(shape)}")
        magnitude = parts.get("lora_magnitude_vector")

        def change(weight: mx.array, tensors: Tensors) -> mx.array:
            rows = (weight.T if turned else weight.flatten(1)) + factors.product(tensors)
            if magnitude:  # DoRA
                rows *= tensors[magnitude].reshape(-1, 1) / mx.linalg.norm(rows, axis=1, keepdims=True)
            return rows.T if turned else rows.reshape(shape)

        self._untie(target)
        self._change(target, [a, b, *filter(None, [magnitude])], change)
        if bias := parts.get("lora_B.bias"):
            self._change(self._target(f"{module}.bias"), [bias], lambda old, t: old + t[bias] * factors.scale)

    @cached_property
    def _experts(self) -> dict[str, dict[str, dict[int | None, str]]]:
        """By module and projection, the base's tensor of each expert, or under None of all."""
        found: dict[str, dict[str, dict[int | None, str]]] = defaultdict(lambda: defaultdict(dict))
        for bare, name in self._by_bare_name.items():
            if (match := EXPERT.fullmatch(f".{bare}")) and match[5] != "bias":
                index = match[2] or match[4]
                found[match[1]][match[3]][int(index) if index else None] = name
        return found

    def _add_to_experts(self, module: str, a: str, b: str) -> None:
        """transformers holds two stacks, and peft's names do not say which is meant. The shapes do."""
        stored = self._experts.get(f".{_bare(module)}")
        if not stored:
            raise self._misfit(f"the base has no {module}")
        shapes = {kind: self._current(next(iter(names.values()))).shape for kind, names in stored.items()}
        count, down = (shapes["down"][0] if None in stored["down"] else len(stored["down"])), shapes["down"]
        turned = (
            "gate_up" in shapes
            and shapes["gate_up"][-1] == 2 * down[-2]
            and shapes["gate_up"][-2] == down[-1]
        )
        width, inner = down[:0:-1] if turned else down[-2:]
        first = "gate_up" if "gate" in stored or "gate_up" in stored else "up"
        (ranks, inputs), (outputs, _) = self._stored[a].shape, self._stored[b].shape
        sizes = {(width, inner): "down", (inner * (1 + (first == "gate_up")), width): first}
        if not (kind := sizes.get((outputs, inputs)) or sizes.get((inputs, outputs))) or ranks % count:
            raise self._misfit(f"{module} has no stack of {count} experts of {[outputs, inputs]}")
        factors = _Factors(a, b, self._scale(f"{module}.{kind}_proj", ranks // count), count)
        swapped = (outputs, inputs) not in sizes

        def add(name: str, expert: int | None, rows: slice) -> None:
            def change(weight: mx.array, tensors: Tensors) -> mx.array:
                delta = factors.product(tensors, slice(None) if expert is None else expert)
                delta = (delta.swapaxes(-1, -2) if swapped else delta)[..., rows, :]
                return weight + (delta.swapaxes(-1, -2) if turned else delta)

            self._change(name, [a, b], change)

        halves = {"gate": slice(inner), "up": slice(inner, None)}
        for projection, rows in ({kind: slice(None)} if kind in stored else halves).items():
            for expert, name in stored[projection].items():
                add(name, expert, rows)


def _bare(name: str) -> str:
    return _CONTAINERS.sub("", common_name(name))
