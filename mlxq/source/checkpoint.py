"""A model to read from, one tensor at a time."""

import hashlib
import os
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from threading import Thread
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxq.device import after_reads
from mlxq.errors import SourceError
from mlxq.grid import Grid
from mlxq.packing import Packed
from mlxq.progress import notice
from mlxq.source.adapter import with_base
from mlxq.source.architecture import load_tokenizer, read_config
from mlxq.source.facts import context_length
from mlxq.source.location import locate
from mlxq.source.parts import Parts, names_apart
from mlxq.source.prefetch import prefetch
from mlxq.source.readers.carry import Carrier
from mlxq.source.readers.contents import Contents, float_config
from mlxq.source.readers.exports.folder import find_manifest
from mlxq.source.readers.lineage import Origin, lineage
from mlxq.source.side_files import side_files
from mlxq.source.translation import Translator

_SPAN_BYTES = 1 << 28
"""A source is hashed in spans, on several cores: one core is slower than a disk."""


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash_span(path: Path, start: int) -> str:
    digest, piece = hashlib.sha256(), memoryview(bytearray(1 << 20))
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        while file.tell() < start + _SPAN_BYTES and (count := file.readinto(piece)):
            digest.update(piece[:count])
    return digest.hexdigest()


def is_export(folder: str | os.PathLike[str]) -> bool:
    """Whether a folder holds a TQ or int8 manifest, which `Source` loads and mlx-lm does not."""
    path = Path(folder).expanduser()
    return path.is_dir() and find_manifest(path, os.listdir(path)) is not None


class Source:
    """A folder or Hub model, or an adapter merged into its base, as floats under mlx-lm's names.

    Opening one reads headers, and a stored head that may repeat the embedding; without `download`, only if
    it is on disk. `weights` and `load` give fresh lazy arrays on each call, so a caller that drops what it
    has used holds no more than it is working on. `load` gives the text model; `weights` has the towers and
    the MTP head too, unless `text_only`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        revision: str | None = None,
        trust_remote_code: bool = False,
        text_only: bool = False,
        *,
        download: bool = True,
    ) -> None:
        self.given, self.text_only = os.fspath(model), text_only
        self.location = with_base(locate(model, revision))
        self.location.require_model()
        base = self.location.base
        merged = (
            [f"{self.location.name} is an adapter, and is merged into its base, {base.name}."] if base else []
        )
        self.folder = self.location.folder
        self.trust_remote_code = trust_remote_code
        stated = read_config(self.folder)
        translator = Translator(self.folder, float_config(stated), trust_remote_code)
        self._build = translator.build
        self._stamps = self._stamp_files()
        self.contents = Contents(self.location, stated, translator.shapes)
        """The tensors under the checkpoint's own names."""
        apart = names_apart(self.location, self.contents)
        self._translation = translator.translate(
            {name: array for name, array in self.contents.placeholders().items() if name not in apart},
            lambda *pair: self.contents.same(*pair) if download or self.contents.on_disk(pair) else None,
            self.contents.format,
        )
        self.config = self._translation.config
        """The config of the floating-point model, as mlx-lm needs it."""
        self.notes = [*merged, *self._translation.notes]
        """An adapter's base, and where the config contradicts the tensors or cannot be followed."""
        for note in self.notes:
            notice(note)
        self.correct = self._translation.correct
        differences = self._translation.differences
        self.stock_faults = [
            difference.text for difference in differences if difference.correct or difference.limit
        ]
        """What stock mlx-lm gets wrong about this model, and mlxq does not."""
        limits = [context_length(self.config), *(difference.limit for difference in differences)]
        self.context = min(filter(None, limits), default=None)
        """The most tokens that the model can attend to, if that is known."""
        self.float32_vectors = False
        """Set this to get norms and biases in float32, which makes the whole model compute in it."""
        if self._translation.spare_biases and any(name.endswith(".bias") for name in self.contents.entries):
            self.contents.require_zeros(self._spare_biases())

    def _spare_biases(self) -> list[str]:
        """The biases of the text model's quantized layers that mlx-lm has no place for."""
        layers = (name.removesuffix("weight") for name in self.contents.encoded if name not in self._unused)
        return [f"{layer}bias" for layer in layers if f"{layer}bias" in self._unused]

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.folder, self.trust_remote_code)

    def build(self) -> nn.Module:
        """A new model, with random weights that are never computed."""
        return self.correct(self._build(self.config))

    def _stamp_files(self) -> dict[str, tuple[int, ...]]:
        """What tells whether a local file has been saved over or replaced. A Hub commit cannot change."""
        stamps: dict[str, tuple[int, ...]] = {}
        for name in () if self.location.repo and not self.location.base else self.location.files:
            with suppress(OSError):
                status = (self.folder / name).stat()
                stamps[name] = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return stamps

    def require_unchanged(self) -> None:
        """Stop if a file of the model has changed since it was opened."""
        now, used = self._stamp_files(), {"config.json", *self.contents.files, *side_files(self.folder)}
        changed = [name for name, stamp in self._stamps.items() if name in used and now.get(name) != stamp]
        # A backup moves only the last of the times, but so does a copy that keeps the rest.
        touched = all(now.get(name, ())[:3] == self._stamps[name][:3] for name in changed)
        if changed and not (touched and self.digest == self._hash()):
            raise SourceError(
                f"{self.folder / changed[0]} changed during the run, so the work so far may mix two models, "
                "and is discarded. Run this again once nothing writes to the source."
            )
        self._stamps = now

    @cached_property
    def stored_grids(self) -> dict[str, Grid]:
        """By module path, the MLX grid that holds the codes of an already quantized source."""
        if not self.contents.format:
            return {}
        encoded, carried, grids = self.contents.encoded, self._carrier.grids, {}
        lost: Counter[str] = Counter()
        for path, module in self.build().named_modules():
            if not (hasattr(module, "to_quantized") and (origin := self.origins.get(f"{path}.weight"))):
                continue
            if grid := carried.get(f"{path}.weight"):
                grids[path] = grid
            elif parts := [encoded[name] for name in origin.sources if name in encoded]:
                gridless = next((part.label for part in parts if not part.grid), None)
                lost[gridless or "rearranged by mlx-lm as it loads"] += 1
        if lost:
            kinds = "; ".join(f"{count} {kind}" for kind, count in lost.most_common())
            notice(
                f"No MLX grid holds the codes of {lost.total()} of the modules of {self.location.name} "
                f"({kinds}). They are dequantized, and stay so unless a recipe names them; "
                "rounded again, the errors add up."
            )
        return grids | self.parts.stored_grids

    def stored(self, path: str, grid: Grid) -> Packed | None:
        """The module's own codes on `grid`, if the source is quantized and they carry over unrounded."""
        if path in self.parts.stored_grids:
            return self.parts.stored(path, grid)
        return self._carrier.packed(f"{path}.weight", grid) if path in self.stored_grids else None

    @cached_property
    def _carrier(self) -> Carrier:
        return Carrier(self.contents, self.origins, self.translate)

    def translate(self, tensors: Mapping[str, mx.array]) -> dict[str, mx.array]:
        """mlx-lm's weights, lazily, from arrays under the names of `contents`."""
        return self._weights(self.build(), tensors)

    def _weights(self, model: nn.Module, tensors: Mapping[str, mx.array]) -> dict[str, mx.array]:
        weights = self._translation.weights(model, tensors)
        vectors = (
            n for n, w in weights.items() if self.float32_vectors and w.ndim == 1 and w.dtype == mx.float16
        )
        return weights | {name: weights[name].astype(mx.float32) for name in vectors}

    def load(self, shapes_only: bool = False) -> nn.Module:
        """The lazy model. With `shapes_only` its weights are zeros, and nothing is downloaded."""
        model = self.build()
        tensors = self.contents.placeholders() if shapes_only else self.contents.load()
        with after_reads():
            model.load_weights(list(self._weights(model, tensors).items()))
        return model

    def weights(self) -> dict[str, mx.array]:
        return dict(tree_flatten(self.load().parameters())) | self.parts.weights()

    def read_all(self, skip: Container[str] = ()) -> Iterator[tuple[str, mx.array]]:
        """Every one of `weights` that is not in `skip`, each evaluated in its turn."""
        names = (name for name, _ in tree_flatten(self.load(shapes_only=True).parameters()))
        yield from self._read({name: self.origins[name].sources for name in names if name not in skip})
        parts = self.parts.weights()
        for name in [name for name in parts if name not in skip]:
            mx.eval(parts[name])
            yield name, parts.pop(name)

    def _under(self, prefixes: Iterable[str]) -> dict[str, tuple[str, ...]]:
        """The text model's weights at or below these paths, each with the tensors that it is made from."""
        starts = tuple(f"{prefix.removesuffix('.')}." for prefix in prefixes)
        return {
            name: origin.sources for name, origin in self.origins.items() if f"{name}.".startswith(starts)
        }

    def read(self, prefixes: Iterable[str]) -> Iterator[tuple[str, mx.array]]:
        """The text model's weights at or below these paths, such as one block's, each evaluated in its turn.

        Only their shards are opened. A weight's bytes are in memory before anything is decoded or stacked,
        since Metal's watchdog stops GPU work that waits for the disk.
        """
        return self._read(self._under(prefixes))

    def _read(self, wanted: Mapping[str, tuple[str, ...]]) -> Iterator[tuple[str, mx.array]]:
        contents, names = self.contents, dict.fromkeys(chain(*wanted.values()))
        raw = contents.raw(names)
        weights = self.translate(contents.placeholders() | contents.decode(names, raw))
        for name, sources in wanted.items():
            mx.eval([raw.pop(part) for part in contents.parts(sources) if part in raw])
            mx.eval(weights[name])
            yield name, weights.pop(name)

    def read_ahead(self, prefixes: Iterable[str]) -> Thread:
        """Start to bring into the system's file cache what `read` will need for these paths, and return."""
        return prefetch(self.contents.places(chain(*self._under(prefixes).values())))

    @cached_property
    def origins(self) -> dict[str, Origin]:
        tensors = self.contents.placeholders()
        return lineage(tensors, self.translate(tensors))

    @cached_property
    def _unused(self) -> set[str]:
        return self.contents.entries.keys() - {n for origin in self.origins.values() for n in origin.sources}

    @cached_property
    def parts(self) -> Parts:
        """The towers and the MTP head."""

        def text() -> dict[str, mx.array]:
            return dict(tree_flatten(self.load(shapes_only=True).parameters()))

        return Parts(self.location, self.config, self.contents, () if self.text_only else self._unused, text)

    @cached_property
    def dropped(self) -> list[str]:
        """The checkpoint's tensors that no weight is made from."""
        contents, unused = self.contents, self._unused - self.parts.kept
        parts = (contents.encoded[name].parts if name in contents.encoded else (name,) for name in unused)
        return sorted([*contents.ignored, *(part for names in parts for part in names)])

    @cached_property
    def digest(self) -> str:
        """Changes whenever the model does: a Hub commit, or a hash of a folder's contents."""
        return self._hash()

    def _hash(self) -> str:
        base = self.location.base
        if self.location.revision and not base:
            return self.location.revision
        names = ["config.json", *self.contents.files, *side_files(self.folder)]
        # An adapter's base on the Hub is known by its commit too.
        commit = [base.revision] if base and base.revision else []
        names = [name for name in names if not (commit and name.startswith("model"))]
        sizes = {name: (self.folder / name).stat().st_size for name in names}
        spans = [(name, start) for name, size in sizes.items() for start in range(0, size or 1, _SPAN_BYTES)]
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads:
            hashes = threads.map(lambda span: (span[0], _hash_span(self.folder / span[0], span[1])), spans)
            return hashlib.sha256(repr([*commit, *hashes]).encode()).hexdigest()
