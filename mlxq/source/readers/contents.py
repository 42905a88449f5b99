"""Any checkpoint as floating-point tensors under its own names, with no need for an architecture."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path

import mlx.core as mx

from mlxq.device import after_reads
from mlxq.errors import MlxqError
from mlxq.packing import Packed
from mlxq.progress import notice
from mlxq.source.location import Location
from mlxq.source.readers import (
    auto_round,
    awq,
    compressed_tensors,
    fp4,
    fp8,
    gptq,
    lora,
    mlx_folder,
    modelopt,
)
from mlxq.source.readers.encoded import FLOATS, Encoded, Headers, QuantConfig
from mlxq.source.readers.exports.folder import Exported, find_manifest
from mlxq.source.tensors import DTYPES, Entry, load_tensors, read_json

_READERS: dict[str, Callable[[QuantConfig, Headers], dict[str, Encoded]]] = {
    "auto-round": auto_round.read,
    "awq": awq.read,
    "compressed-tensors": compressed_tensors.read,
    "fp8": fp8.read,
    "gptq": gptq.read,
    "mlx": mlx_folder.read,
    "modelopt": modelopt.read,
    "mxfp4": fp4.read,
    "mxfp8": fp8.read,
}
_ALIASES = {
    **dict.fromkeys(("auto_round", "intel/auto-round"), "auto-round"),
    **dict.fromkeys(("modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed"), "modelopt"),
    "fbgemm_fp8": "fp8",
}
_BLOCKS = ("quantization", "quantization_config", "compression_config")
_SETTINGS_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
"""Where some writers keep the block instead."""
_ACTIVATION_PARTS = (
    *(".input_scale", ".input_global_scale", ".input_zero_point", ".output_scale", ".output_zero_point"),
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".k_zero_point", ".v_zero_point", "activation_scale"),
    *(".k_bias", ".v_bias", ".input_scale_ub"),
)
"""They quantize activations and the KV cache, which MLX runs in floating point."""
_CODES = (".qweight", ".weight_packed", ".weight_scale", "_scale_inv")


def stated_config(location: Location) -> QuantConfig:
    """config.json, which only a language model must have."""
    return read_json(location.folder / "config.json") if "config.json" in location.files else {}


def float_config(config: QuantConfig) -> QuantConfig:
    """A config less all that it says of quantization."""
    kept = {key: value for key, value in config.items() if key not in (*_BLOCKS, "quantize_activations")}
    if isinstance(kept.get("text_config"), dict):
        kept["text_config"] = float_config(kept["text_config"])
    return kept


def _settings(location: Location, config: QuantConfig) -> QuantConfig | None:
    """The quantization block, wherever the checkpoint's writer kept it, with its `quant_method`."""
    sections = [config, text] if isinstance(text := config.get("text_config"), dict) else [config]
    for key, block in ((key, section.get(key)) for section in sections for key in _BLOCKS):
        if block and not isinstance(block, dict):
            raise MlxqError(f"{location.folder / 'config.json'}: {key} must be a JSON object. Fix it.")
        if block:
            marks = {"load_in_4bit": "bitsandbytes", "quant_algo": "modelopt", "producer": "modelopt"}
            fallback = next((method for mark, method in marks.items() if mark in block), "mlx")
            method = "mlx" if key == "quantization" else str(block.get("quant_method", fallback)).lower()
            return block | {"quant_method": _ALIASES.get(method, method)}
    for name, method in _SETTINGS_FILES.items():
        if name in location.files:
            return {"quant_method": method} | read_json(location.folder / name)
    return None


def stated_format(location: Location, config: QuantConfig) -> str | None:
    """The `quant_method` of a checkpoint, or None if it is not quantized."""
    return settings["quant_method"] if (settings := _settings(location, config)) else None


class Contents:
    """Opening one reads headers only, and `load` gives fresh lazy arrays on each call.

    `shapes` gives the architecture's parameters, for the formats that do not say all about themselves.
    """

    def __init__(
        self,
        location: Location,
        config: QuantConfig,
        shapes: Callable[[], Mapping[str, tuple[int, ...]]] = dict,
    ) -> None:
        self._location, self._config, self._shapes = location, config, cache(shapes)
        self._zeros: list[str] = []
        manifest = find_manifest(location.folder, location.files)
        self._export = Exported(location, manifest, self._shapes) if manifest else None
        self._settings = None if manifest else _settings(location, config)
        self.format: str | None = self._settings["quant_method"] if self._settings else None
        """None for a checkpoint that is not quantized."""
        if self._export:
            self.format, self.files = self._export.format, self._export.files
            self.stored, self.encoded = self._export.entries, self._export.encoded
            self._list_tensors()
            return
        if self.format == "bitsandbytes" and all(e.dtype in FLOATS for _, e in location.entries().values()):
            notice(f"The config of {location.name} names bitsandbytes, but its weights are plain floats.")
            self.format = self._settings = None
        if self.format and self.format not in _READERS:
            raise MlxqError(
                f"{location.folder}: mlxq does not read {self.format} checkpoints, only "
                f"{', '.join(_READERS)}. Give the model's 16-bit original."
            )
        self._places = location.entries()
        self.files = sorted({shard for shard, _ in self._places.values()})
        """Those that decide the weights, beside config.json."""
        self.files += [name for name in _SETTINGS_FILES if name in location.files]
        self.files += [lora.CONFIG, lora.WEIGHTS] if location.base else []
        self.stored = {name: entry for name, (_, entry) in self._places.items()}
        self._read()

    def _read(self) -> None:
        folder = self._location.folder
        present = {name for name in self.files if (folder / name).exists()}
        self._checked = len(present) == len(self.files)
        self.encoded = {}
        if self._settings:
            small = load_tensors(
                folder, {n: place for n, place in self._places.items() if place[0] in present}
            )

            def peek(name: str) -> mx.array | None:
                mx.eval(values := small.pop(name, None))
                return values

            headers = Headers(folder, self.stored, peek, self._shapes, self._config)
            try:
                self.encoded = _READERS[self._settings["quant_method"]](self._settings, headers)
            except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError) as error:
                raise MlxqError(
                    f"{folder / 'config.json'}: the {self.format} settings are malformed ({error!r}). "
                    "Fix them or download the model again."
                ) from error
        self._list_tensors()
        if self._location.base:
            self._merge_adapter()

    def _merge_adapter(self) -> None:
        stored, kind = self._location.header(lora.WEIGHTS), self._config.get("model_type")
        changed = lora.Merge(self._location.folder, stored, self.entries, self.encoded, kind).changed
        self._places |= {name: (lora.WEIGHTS, entry) for name, entry in stored.items()}
        self.encoded = self.encoded | changed
        self.entries |= {name: Entry(w.dtype or self._dtype, w.shape) for name, w in changed.items()}

    def _list_tensors(self) -> None:
        makes = {part: name for name, weight in self.encoded.items() for part in weight.parts}
        plain = {name: entry for name, entry in self.stored.items() if name not in makes}
        self.ignored = [name for name in plain if self._settings and name.endswith(_ACTIVATION_PARTS)]
        for name in self.ignored:
            del plain[name]
        for name, entry in plain.items():
            is_codes = name.endswith(".weight") and entry.dtype in ("U8", "I8", "U32", "I32")
            if is_codes or entry.dtype.startswith("F8") or name.endswith(_CODES):
                raise MlxqError(
                    f"{self._location.folder}: {name} holds {entry.dtype} codes that config.json does "
                    "not explain. Restore its quantization_config, or give the model's 16-bit original."
                )
        dtype = self._dtype = self._model_dtype(plain)
        self.entries: dict[str, Entry] = {}
        """The tensors that `load` gives, in the checkpoint's order."""
        for name, entry in self.stored.items():
            if name in makes:
                weight = self.encoded[makes[name]]
                self.entries[makes[name]] = Entry(weight.dtype or dtype, weight.shape)
            elif name in plain:
                # Packers leave float16 biases in a bfloat16 model, and the mix would run in float32.
                is_bias = (
                    name.endswith(".bias") and f"{name[:-4]}weight" in self.encoded and entry.dtype == "F16"
                )
                self.entries[name] = Entry(dtype, entry.shape) if is_bias and self._settings else entry

    def _model_dtype(self, plain: Mapping[str, Entry]) -> str:
        """The dtype of most unquantized weights, else the config's."""
        sizes: Counter[str] = Counter()
        for name, entry in plain.items():
            if entry.dtype in FLOATS and name.endswith(".weight") and not self._export:
                sizes[entry.dtype] += entry.nbytes // DTYPES[entry.dtype].size
        if sizes:
            return sizes.most_common(1)[0][0]
        stated = str(self._config.get("dtype") or self._config.get("torch_dtype"))
        return {"bfloat16": "BF16", "float16": "F16"}.get(stated, "F32")

    def _fetch(self) -> None:
        if not self._export:
            self._location.fetch(self.files)
            if not self._checked:
                self._read()
            self._check_zeros()

    def require_zeros(self, names: list[str]) -> None:
        """Stop unless these biases are all zero: now, or as soon as they are downloaded."""
        self._zeros = names
        if self.on_disk(names):
            self._check_zeros()

    def _check_zeros(self) -> None:
        mx.eval(biases := self._stored(self._zeros))
        if wrong := [name for name, bias in biases.items() if bias.any()]:
            raise MlxqError(
                f"{self._location.folder}: {wrong[0]} is not zero, and config.json gives that layer no bias. "
                "Check that both come from the same model."
            )
        self._zeros = []

    def _stored(self, names: Iterable[str]) -> dict[str, mx.array]:
        if self._export:
            return self._export.load()
        return load_tensors(self._location.folder, {name: self._places[name] for name in names})

    def placeholders(self) -> dict[str, mx.array]:
        return {name: entry.placeholder() for name, entry in self.entries.items()}

    def load(self) -> dict[str, mx.array]:
        raw = self.raw(self.entries)
        with after_reads():
            return self.decode(self.entries, raw)

    def raw(self, names: Iterable[str]) -> dict[str, mx.array]:
        """Fresh lazy reads of the stored tensors that these are made from. Opens only their shards."""
        self._fetch()
        return self._stored(self.parts(names))

    def decode(self, names: Iterable[str], stored: Mapping[str, mx.array]) -> dict[str, mx.array]:
        """The named tensors, lazily, from their `raw` ones."""
        if not self.encoded:
            return {name: stored[name] for name in names}
        tensors = {}
        for name in names:
            values = self.encoded[name].decode(stored) if name in self.encoded else stored[name]
            tensors[name] = values.astype(DTYPES[self.entries[name].dtype])
        return tensors

    def places(self, names: Iterable[str]) -> dict[Path, list[str]]:
        """By safetensors file, the stored tensors that these are made from."""
        found = defaultdict(list)
        for part in [] if self._export else self.parts(names):
            found[self._places[part][0]].append(part)
        return {self._location.folder / shard: parts for shard, parts in found.items()}

    def parts(self, names: Iterable[str]) -> list[str]:
        """The stored tensors that these are made from."""
        return [p for name in names for p in (self.encoded[name].parts if name in self.encoded else (name,))]

    def on_disk(self, names: Iterable[str]) -> bool:
        return all(path.exists() for path in self.places(names))

    def same(self, first: str, second: str) -> bool:
        """Whether two tensors are equal in the narrower of their dtypes. Downloads only their shards."""
        names = first, second
        if self.entries[first].shape != self.entries[second].shape:
            return False
        self._location.fetch([path.name for path in self.places(names)])
        stored = self._stored(self.parts(names))
        mx.eval([stored[part] for part in self.parts(names)])
        dtype = min((DTYPES[self.entries[name].dtype] for name in names), key=lambda dtype: dtype.size)
        a, b = (self.encoded[n].decode(stored) if n in self.encoded else stored[n] for n in names)
        return bool(mx.array_equal(a.astype(dtype), b.astype(dtype), equal_nan=True))

    def packed(self, names: Iterable[str], dtype: mx.Dtype | None = None) -> list[Packed] | None:
        """The lazy codes of these weights, or None if the downloaded files show that one has no grid.

        Scales and biases are in `dtype`, or else in the weight's own.
        """
        self._fetch()
        weights = {name: self.encoded[name] for name in names}
        stored = self._stored(part for weight in weights.values() for part in weight.parts)
        found = [
            w.packed(stored, dtype or DTYPES[self.entries[name].dtype])
            for name, w in weights.items()
            if w.packed
        ]
        return found if len(found) == len(weights) else None
