"""The checks of a folder. Each yields a sentence for every fault that it finds."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import mlx.core as mx

from mlxq.device import after_reads
from mlxq.device.inference import make_runnable
from mlxq.errors import MlxqError
from mlxq.evaluation.readback import is_container, read_back
from mlxq.grid import Grid
from mlxq.output.config import is_entry, portability_findings
from mlxq.output.report import REPORT, Report
from mlxq.packing import Packed, take_packed
from mlxq.progress import Progress
from mlxq.solvers.plain import is_finite, overflows, relative_error
from mlxq.source.architecture import load_stock, load_tokenizer, model_builder, read_config, sanitize
from mlxq.source.checkpoint import Source, sha256
from mlxq.source.proof import is_lossless
from mlxq.source.tensors import (
    INDEX,
    MTP_FILES,
    SHARD_PATTERN,
    TOWERS_FILE,
    Entry,
    load_tensors,
    read_header,
    read_index,
    read_json,
)
from mlxq.upstream import vlm
from mlxq.walk.blocks import Walk
from mlxq.walk.budget import Budget, Resources
from mlxq.walk.language import language_model
from mlxq.walk.schedule import schedule
from mlxq.walk.walkable import Batch
from mlxq.wording import summary


def headers_in(folder: Path, *patterns: str) -> dict[str, dict[str, Entry]]:
    return {path.name: read_header(path) for pattern in patterns for path in sorted(folder.glob(pattern))}


def tensors_in(folder: Path, sidecars: tuple[str, ...] = (TOWERS_FILE, *MTP_FILES)) -> dict[str, mx.array]:
    headers = headers_in(folder, SHARD_PATTERN, *sidecars).items()
    return load_tensors(folder, {name: (file, e) for file, entries in headers for name, e in entries.items()})


def _grids(folder: Path, tensors: Mapping[str, mx.array]) -> dict[str, Grid]:
    """The config's well-formed entries of stored modules. `portability_findings` speaks of the others."""
    block = read_json(folder / "config.json").get("quantization")
    entries = block.items() if isinstance(block, dict) else ()
    return {path: Grid(**entry) for path, entry in entries if is_entry(entry) and f"{path}.weight" in tensors}


def checksum_findings(folder: Path, report: Report) -> Iterator[str]:
    for name, digest in report["files"].items():
        if Path(name).is_absolute() or ".." in Path(name).parts:
            yield f"{REPORT} lists {name}, which is outside the folder"
        elif not (folder / name).is_file():
            yield f"{name} is missing"
        elif sha256(folder / name) != digest:
            yield f"{name} does not match its checksum"


def index_findings(folder: Path) -> Iterator[str]:
    shards = headers_in(folder, SHARD_PATTERN, TOWERS_FILE)
    if (index := read_index(folder)) is None:
        yield f"{INDEX} is missing"
        return
    yield from (
        f"{shard} is in the index, but missing" for shard in sorted(set(index.values()) - set(shards))
    )
    for shard, entries in shards.items():
        listed = {name for name, file in index.items() if file == shard}
        if not listed:
            harm = "mlx-vlm would not find it" if shard == TOWERS_FILE else "mlx-lm would merge it in"
            yield f"{shard} is not in the index, and {harm}"
        elif odd := sorted(listed ^ set(entries)):
            yield f"{shard} and the index disagree on {odd[0]}"


def config_findings(folder: Path, report: Report | None) -> Iterator[str]:
    grids = _grids(folder, tensors := tensors_in(folder))
    yield from portability_findings(read_json(folder / "config.json"), set(tensors))
    for path, grid in grids.items():
        if f"{path}.scales" not in tensors:
            continue
        words, groups = tensors[f"{path}.weight"].shape[-1], tensors[f"{path}.scales"].shape[-1]
        if words * 32 != groups * grid.group_size * grid.bits:
            yield f"config.json says {grid} for {path}, which its shapes do not fit"
    for path, module in report["modules"].items() if report else ():
        if grids.get(path) != Grid(module["bits"], module["group_size"], module["mode"]):
            yield f"config.json and {REPORT} disagree on {path}"


def _copies(tensors: Mapping[str, mx.array]) -> list[str]:
    """Scales and biases stored without a weight, which mlx-vlm needs for Gemma 3's tied head."""
    stems = {name: name.rpartition(".")[0] for name in tensors if name.endswith((".scales", ".biases"))}
    return [name for name, stem in stems.items() if f"{stem}.weight" not in tensors and "lm_head" in stem]


def stored_tensors(
    folder: Path, trust_remote_code: bool, text_only: bool = False
) -> tuple[dict[str, mx.array], dict[str, Grid]]:
    """The lazy tensors under MLX's names, and the grids by path."""
    if is_container(folder):
        return read_back(Source(folder, None, trust_remote_code, text_only))
    return (tensors := tensors_in(folder)), _grids(folder, tensors)


def value_findings(folder: Path, trust_remote_code: bool) -> Iterator[str]:
    tensors, grids = stored_tensors(folder, trust_remote_code)
    for name in _copies(tensors):
        leaf = name.rpartition(".")[2]
        originals = [array for other, array in tensors.items() if other.endswith(f".embed_tokens.{leaf}")]
        mx.eval(tensors[name], originals)
        if not any(mx.array_equal(tensors[name], original) for original in originals):
            yield f"{name} has no weight, and is no copy of the embedding's {leaf}"
    for path, grid in grids.items():
        packed = take_packed(tensors, path, grid)
        mx.eval(packed.scales, packed.biases)
        if overflows(packed):
            yield f"{path} dequantizes to NaN or infinity"
    for name in [name for name, array in tensors.items() if mx.issubdtype(array.dtype, mx.floating)]:
        mx.eval(array := tensors.pop(name))
        # A scalar may be a clipping bound, for which infinity means none.
        if not is_finite(array) and (array.ndim or mx.isnan(array)):
            yield f"{name} holds NaN or infinite values"


def changed_on_load(folder: Path, trust_remote_code: bool) -> Iterator[str]:
    load_stock(folder, trust_remote_code)
    config, stored = read_config(folder), tensors_in(folder, sidecars=())
    with after_reads():
        loaded = sanitize(model_builder(folder, config, trust_remote_code)(config), stored)
    for name in [name for name in loaded if name in stored and loaded[name] is not stored[name]]:
        before, after = stored.pop(name), loaded.pop(name)
        mx.eval(before, after)
        if before.shape != after.shape or not mx.allclose(before, after, rtol=2e-2, atol=1e-6):
            yield f"mlx-lm changes {name} when it loads it"


def loading_findings(
    folder: Path, trust_remote_code: bool, progress: Progress, budget: Budget
) -> Iterator[str]:
    """Reload through stock mlx-lm, or mlxq's reader of GPTQ and AutoRound, and run one token."""
    if is_container(folder):
        model = make_runnable(Source(folder, None, trust_remote_code).load())
    else:
        yield from changed_on_load(folder, trust_remote_code)
        model = make_runnable(load_stock(folder, trust_remote_code))
    try:
        traced, token = schedule(language_model(folder.name, lambda: model)), Batch(mx.ones((1, 1), mx.int32))
        with Walk(traced, [token], Resources(budget), stock=True) as walk:
            for number, _ in enumerate(walk, 1):
                progress("Checking", number, len(walk.stages))
            (logits,) = walk.results()
        if not is_finite(logits.max(-1)) or mx.isnan(logits).any():  # padding may have -inf
            yield "a forward pass gives NaN or infinite logits"
    except (MlxqError, ValueError, TypeError, LookupError, AttributeError) as error:
        yield f"a forward pass fails: {summary(error.__cause__ or error)}"


def tower_findings(folder: Path, trust_remote_code: bool) -> Iterator[str]:
    try:
        vlm.load_model(folder, trust_remote_code)
    except Exception as error:
        yield f"mlx-vlm cannot load the folder: {summary(error)}"


def tokenizer_findings(folder: Path, trust_remote_code: bool) -> Iterator[str]:
    load_tokenizer(folder, trust_remote_code)
    yield from ()


def _claim_finding(source: Source, path: str, weight: mx.array, packed: Packed, claim: dict) -> str | None:
    if (
        packed.scales.shape[:-1] != weight.shape[:-1]
        or packed.scales.shape[-1] * packed.grid.group_size != weight.shape[-1]
    ):
        return "does not have the source's shape"
    if claim.get("lossless"):
        return (
            None
            if is_lossless(source, path, weight, packed)
            else "is marked lossless, but differs from the source"
        )
    if "error" in claim and (error := relative_error(weight, packed)) > 1.05 * claim["error"] + 1e-9:
        return f"is further from the source ({error:.3g}) than reported ({claim['error']:.3g})"
    return None


def source_findings(folder: Path, source: Source, report: Report | None, progress: Progress) -> Iterator[str]:
    tensors, grids = stored_tensors(folder, source.trust_remote_code, source.text_only)
    for name in _copies(tensors):
        del tensors[name]
    dropped = source.contents.ignored if is_container(folder) else source.dropped
    for name in sorted(set(dropped) ^ set(report["dropped"])) if report else ():
        yield f"the source and {REPORT} disagree on whether {name} was dropped"
    total, trained = (
        len(source.origins) + len(source.parts.roles),
        set(report["distillation"]["tensors"] if report and "distillation" in report else ()),
    )
    for done, (name, weight) in enumerate(source.read_all(), 1):
        path = name.removesuffix(".weight")
        if name not in tensors:
            yield f"the source's {name} is not in the folder"
        elif path in grids:
            packed = take_packed(tensors, path, grids[path])
            mx.eval(packed.arrays())
            claim = dict(report["modules"].get(path, {})) if report else {}
            if finding := _claim_finding(source, path, weight, packed, claim):
                yield f"{path} {finding}"
        else:
            mx.eval(stored := tensors.pop(name))
            if name not in trained and not mx.array_equal(stored, weight):
                yield f"{name} is not quantized, but differs from the source"
        progress("Comparing", done, total)
    yield from (f"{name} comes from no tensor of the source" for name in sorted(tensors))
