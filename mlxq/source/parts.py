"""Vision and audio towers and MTP heads: the parts of a checkpoint that its text model does not use.

They keep their names and values, and go into files of their own. mlx-lm reads only `model*.safetensors`, so
it never sees them, and mlx-vlm finds the towers through the index.
"""

import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache, cached_property
from importlib.metadata import version

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxq.device import after_reads
from mlxq.grid import Grid
from mlxq.layout import Layout, ModuleInfo, TensorInfo
from mlxq.packing import Packed
from mlxq.source.facts import Config
from mlxq.source.location import Location
from mlxq.source.readers.carry import refine
from mlxq.source.readers.contents import Contents
from mlxq.source.readers.lineage import lineage
from mlxq.source.tensors import MTP_FILE, MTP_FILES, TOWERS_FILE, Entry, Sidecar, entry_of
from mlxq.upstream import vlm
from mlxq.wording import summary

_MTP = re.compile(r"(^|[._])(mtp|nextn)")
MTP_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules", "num_mtp_layers")
_LAYER = re.compile(r"^(?:model\.|language_model\.)*layers\.(\d+)\.")
_AUDIO = re.compile(r"audio|speech|sound|talker|code2wav")
_VISION = re.compile(r"vis(ion|ual)|image|multi_modal|mm_projector")
_TEXT = re.compile(r"lm_head|rotary_emb|language_model|text_model")
_MTP_AS_IS = re.compile(r"(^|[._])(gate|router|expert_gate)$")

_GEMMA3_EMBEDDING, _GEMMA3_HEAD = "language_model.model.embed_tokens", "language_model.lm_head"


def _root(name: str) -> str:
    return name.removeprefix("model.").partition(".")[0]


def _roles(config: Config, unused: Iterable[str], used: Iterable[str]) -> dict[str, str]:
    """The role of each unused tensor that belongs to a part. The rest are leftovers of the text model."""
    text = config | (config.get("text_config") or {})
    blocks = text.get("num_hidden_layers") if any(text.get(key) for key in MTP_COUNTS) else None
    text_roots, roles = {_root(name) for name in used}, {}
    for name in unused:
        root, layer = _root(name), _LAYER.match(name)
        if _MTP.search(name) or (blocks and layer and int(layer[1]) >= blocks):
            roles[name] = "mtp"
        elif root in text_roots or _TEXT.search(root):
            continue
        elif _AUDIO.search(root):
            roles[name] = "audio"
        elif _VISION.search(root) or config.get("vision_config"):
            roles[name] = "vision"
    return roles


def _stored_name(config: Config, name: str) -> str | None:
    """The name in the output: the source's, except where mlx-vlm could not read that. None drops it."""
    kind = config.get("model_type")
    if kind == "gemma3":
        name = re.sub(r"^vision_tower\.(?!vision_model)", r"\g<0>vision_model.", name.removeprefix("model."))
        # SigLIP's pooling head, which Gemma 3 never calls.
        return None if name.startswith("vision_tower.vision_model.head.") else name
    if kind in ("qwen2_vl", "qwen2_5_vl") and name.startswith("model.visual."):
        return name.removeprefix("model.")
    return name


def _split_experts(tensors: dict[str, mx.array]) -> dict[str, mx.array]:
    """Qwen3.5's fused MTP experts as the three stacks that its runtimes take quantized."""
    for name in [name for name in tensors if name.endswith(".experts.gate_up_proj")]:
        mlp = name.removesuffix(".experts.gate_up_proj")
        stacks = (*mx.split(tensors.pop(name), 2, axis=-2), tensors.pop(f"{mlp}.experts.down_proj"))
        for part, stack in zip(("gate", "up", "down"), stacks, strict=True):
            tensors[f"{mlp}.switch_mlp.{part}_proj.weight"] = stack
    return tensors


@cache
def _code(kind: type) -> str:
    return "".join(inspect.getsource(c) for c in kind.__mro__ if c.__module__.startswith("mlx_vlm"))


def _is_read_directly(modules: Mapping[str, nn.Module], path: str) -> bool:
    """Whether the model's code reads this module's weight, as in `x.astype(self.proj.weight.dtype)`.

    Quantized, that casts the input to integers with no error, so no trial run would show it.
    """
    steps = path.split(".")
    return any(
        f"self.{'.'.join(steps[depth:])}.weight" in _code(owner.__class__)
        for depth in range(len(steps))
        if (owner := modules.get(".".join(steps[:depth]))) is not None
    )


def names_apart(location: Location, contents: Contents) -> set[str]:
    """The tensors in those files of a source that mlx-lm does not read, and never sanitizes."""
    return {
        name for file in (TOWERS_FILE, *MTP_FILES) if file in contents.files for name in location.header(file)
    }


class Parts:
    """A source's towers and MTP head, under their names in the output.

    `unused` are the checkpoint's tensors that the text model is not made from, and `text` gives
    placeholders of that model's own parameters.
    """

    def __init__(
        self,
        location: Location,
        config: Config,
        contents: Contents,
        unused: Iterable[str],
        text: Callable[[], Mapping[str, mx.array]],
    ) -> None:
        self._location, self._config, self._contents, self._text = location, config, contents, text
        spare = set(unused)
        roles = _roles(config, (n for n in contents.entries if n in spare), contents.entries.keys() - spare)
        self._sources = {new: name for name in roles if (new := _stored_name(config, name))}
        self.kept = set(self._sources.values())
        """The checkpoint's tensors that the parts are made from."""
        self._shapes = self._select({name: contents.entries[name].placeholder() for name in self.kept})
        self.roles = {
            name: roles[self._sources[name]] if name in self._sources else "mtp" for name in self._shapes
        }
        """`vision`, `audio` or `mtp`, by tensor."""

    def _select(self, tensors: Mapping[str, mx.array]) -> dict[str, mx.array]:
        chosen = {name: tensors[source] for name, source in self._sources.items()}
        return _split_experts(chosen) if str(self._config.get("model_type")).startswith("qwen3_5") else chosen

    def weights(self) -> dict[str, mx.array]:
        """Fresh lazy arrays."""
        with after_reads():
            return self._select(self._contents.load()) if self._sources else {}

    def towers(self, tensors: Mapping[str, mx.array]) -> dict[str, mx.array]:
        """Those of `tensors` that belong to a tower."""
        return {name: tensors[name] for name, role in self.roles.items() if role != "mtp"}

    @cached_property
    def stored_grids(self) -> dict[str, Grid]:
        """By module path, the MLX grid that holds the codes of an already quantized source."""
        weights = {name: self._contents.encoded.get(source) for name, source in self._sources.items()}
        return {
            n.removesuffix(".weight"): w.grid
            for n, w in weights.items()
            if w and w.grid and n.endswith(".weight")
        }

    def stored(self, path: str, grid: Grid) -> Packed | None:
        """The module's own codes on `grid`, if the source is quantized and they carry over unrounded."""
        if not ((own := self.stored_grids.get(path)) and grid.holds(own)):
            return None
        found = self._contents.packed([self._sources[f"{path}.weight"]])
        return refine(found[0], grid) if found else None

    @cached_property
    def _in_vlm(self) -> tuple[dict[str, nn.Module], dict[str, str]] | str:
        """mlx-vlm's modules, and its one name of each tensor that it takes as it is; or why it has none."""
        if not vlm.installed():
            return f"mlx-vlm is not installed ({vlm.INSTALL})"
        if not vlm.knows(self._config):
            return f"mlx-vlm does not know the architecture {self._config.get('model_type')!r}"
        tensors = {**self._text(), **self.towers(self._shapes)}
        try:
            whole = vlm.Architecture(self._config)
            weights = whole.sanitize(tensors)
            whole.model.load_weights(list(weights.items()))
        except Exception as error:
            return f"mlx-vlm cannot load this model ({summary(error, 160)})"
        taken = {
            n: o.sources[0] for n, o in lineage(tensors, weights).items() if o.sources and not o.operations
        }
        uses = Counter(taken.values())
        return dict(whole.model.named_modules()), {
            ours: own for own, ours in taken.items() if uses[ours] == 1
        }

    @property
    def vlm_paths(self) -> dict[str, str]:
        """mlx-vlm's path of each module, of the text model too, whose weight it takes as it is."""
        names = {} if isinstance(self._in_vlm, str) else self._in_vlm[1]
        return {n.removesuffix(".weight"): own.removesuffix(".weight") for n, own in names.items()}

    def in_vlm(self, text: nn.Module, shapes_only: bool) -> nn.Module:
        """mlx-vlm's whole model, lazily, with the weights of the text model `text`."""
        whole, towers = (
            vlm.Architecture(self._config),
            self.towers(self._shapes if shapes_only else self.weights()),
        )
        with after_reads():
            whole.model.load_weights(
                list(whole.sanitize(dict(tree_flatten(text.parameters())) | towers).items())
            )
        return whole.model

    @property
    def unloadable(self) -> str | None:
        """Why the towers cannot be run here, if there are any and they cannot."""
        has_towers = set(self.roles.values()) - {"mtp"}
        return self._in_vlm if has_towers and isinstance(self._in_vlm, str) else None

    def _module(self, name: str, array: mx.array) -> ModuleInfo | None:
        """The module whose weight this is, if a recipe can name one."""
        path, role = name.removesuffix(".weight"), self.roles[name]
        is_matrix = array.ndim == 2 or (array.ndim == 3 and role == "mtp" and "conv" not in path)
        if path == name or not is_matrix or not mx.issubdtype(array.dtype, mx.floating):
            return None
        info = ModuleInfo(path, tuple(array.shape), array.itemsize, role, stored=self.stored_grids.get(path))
        if role == "mtp":
            return None if _MTP_AS_IS.search(path) and not info.stored else info
        if isinstance(self._in_vlm, str):
            return replace(info, obstacle=self._in_vlm)
        modules, names = self._in_vlm
        if name not in names:
            return replace(info, obstacle="mlx-vlm rewrites its weight on every load")
        own = names[name].removesuffix(".weight")
        if not hasattr(modules.get(own), "to_quantized"):
            return None
        if _is_read_directly(modules, own) or (hasattr(modules[own], "as_linear") and not info.stored):
            return replace(info, obstacle="mlx-vlm may use its weight as a plain array")
        return replace(info, alias=own if own != path else None)

    def _for_vlm(self, module: ModuleInfo) -> ModuleInfo:
        """A module of the text model, with what mlx-vlm needs to find its settings."""
        if self._config.get("model_type") == "gemma3" and module.tied and module.path == _GEMMA3_EMBEDDING:
            return replace(module, alias=_GEMMA3_HEAD, mirrored=True)
        if module.path.startswith("model.language_model."):
            return replace(
                module, alias=module.path.replace("model.language_model", "language_model.model", 1)
            )
        return module

    def extend(self, text: Layout) -> Layout:
        """The layout of the text model, followed by the parts."""
        found = {name: self._module(name, array) for name, array in self._shapes.items()}
        others = [
            TensorInfo(n, a.size, a.nbytes, self.roles[n]) for n, a in self._shapes.items() if not found[n]
        ]
        modules = map(self._for_vlm, text.modules) if self.towers(self._shapes) else text.modules
        return Layout((*modules, *filter(None, found.values())), (*text.others, *others))

    def notes(self) -> list[str]:
        """What a user should know of the towers before the work."""
        notes = []
        if self.unloadable:
            notes.append(f"The towers' tensors are kept as they are, but not tried, since {self.unloadable}.")
        if "vision" in self.roles.values() and not any("processor" in name for name in self._location.files):
            notes.append("The source has no processor files, without which mlx-vlm cannot read images.")
        return notes

    @property
    def tried_with(self) -> str | None:
        """The version of mlx-vlm, if there are towers and it can load them."""
        return version("mlx-vlm") if self.towers(self._shapes) and not self.unloadable else None

    def _mtp_format(self) -> str:
        """The source's `format`: mlx-vlm adds 1 to an MTP head's norms unless its file says `mlx`."""
        shards = [name for name in self._contents.files if name.endswith((".safetensors", MTP_FILE))]
        if not shards:
            return "pt"
        shard = next((name for name in MTP_FILES if name in shards), shards[0])
        self._location.fetch([shard])
        _, metadata = mx.load(str(self._location.folder / shard), format="safetensors", return_metadata=True)
        return "mlx" if dict(metadata).get("format") == "mlx" else "pt"  # type: ignore[arg-type]

    def sidecars(self, layout: Layout, grids: Mapping[str, Grid]) -> list[Sidecar]:
        """The files that hold the parts, for a `ShardWriter`."""
        files: dict[str, dict[str, Entry]] = {TOWERS_FILE: {}, MTP_FILE: {}}
        for name, array in self._shapes.items():
            grid = grids.get(path := name.removesuffix(".weight"))
            entries = _packed_entries(path, array, grid) if grid else {name: entry_of(array)}
            files[MTP_FILE if self.roles[name] == "mtp" else TOWERS_FILE] |= entries
        copies = {}
        for module in layout.modules:
            if module.mirrored and (grid := grids.get(module.path)):
                weight = self._text()[f"{module.path}.weight"]
                for name, entry in list(_packed_entries(module.path, weight, grid).items())[1:]:
                    copies[name] = f"{module.alias}.{name.rpartition('.')[2]}"
                    files[TOWERS_FILE][copies[name]] = entry
        sidecars = [Sidecar(TOWERS_FILE, files[TOWERS_FILE], copies=copies)] if files[TOWERS_FILE] else []
        if files[MTP_FILE]:
            sidecars.append(Sidecar(MTP_FILE, files[MTP_FILE], indexed=False, format=self._mtp_format()))
        return sidecars


def _packed_entries(path: str, weight: mx.array, grid: Grid) -> dict[str, Entry]:
    arrays = mx.quantize(weight, **grid.entry())
    return {f"{path}.{n}": entry_of(a) for n, a in zip(("weight", "scales", "biases"), arrays, strict=False)}
