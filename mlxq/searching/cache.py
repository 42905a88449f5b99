"""What each grid would cost each module of a source: measured once, then kept in the user's cache."""

import hashlib
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import TypedDict, cast

import mlx.core as mx

from mlxq.corpus.batches import calibration_batches
from mlxq.corpus.calibration import CalibrationText
from mlxq.environment import versions
from mlxq.errors import MlxqError
from mlxq.methods.protocol import Request
from mlxq.output.workspace import discarded_if_spoiled, workspace
from mlxq.progress import Progress, notice, silent
from mlxq.routing import Routing
from mlxq.searching.trials import measure_harms
from mlxq.source.checkpoint import Source
from mlxq.source.tensors import read_json
from mlxq.walk.budget import Resources
from mlxq.walk.estimate import Estimate
from mlxq.walk.gradients import measure_sensitivities
from mlxq.walk.language import split_windows, walkable_source
from mlxq.walk.schedule import Schedule, schedule
from mlxq.walk.walkable import Batch
from mlxq.wording import size_text

PROBE_SHARE = 4
"""For this many calibration windows, one more is held out to weigh the errors on."""


_FILE = "measurement.json"


class Measurement(TypedDict):
    harms: dict[str, list[float]]
    """By module path, the KL that each of its `candidates` would cost."""
    routing: dict[str, Routing]


def _hash(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def _cache_dir(source: Source, text: CalibrationText, calibrated: bool) -> Path:
    """The cache's folder for models of this config. Finding it reads no weights."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mlxq"
    return cache / f"search-{_hash(source.config, text.fingerprint(), calibrated, versions())}"


def is_measured(source: Source, text: CalibrationText, calibrated: bool) -> bool:
    folder = _cache_dir(source, text, calibrated)
    return any(folder.glob(f"*/{_FILE}")) and (folder / _hash(source.digest) / _FILE).exists()


def _harms(
    source: Source,
    walk: Schedule,
    windows: mx.array,
    calibrated: bool,
    resources: Resources,
    progress: Progress,
) -> tuple[dict[str, mx.array], dict[str, Routing]]:
    """Measure the KL of every candidate grid of every module. All ranks call this."""
    assert resources.folder
    if len(windows) < 2:
        windows = windows[:, : windows.shape[1] // 2 * 2].reshape(2, -1)
    held = max(1, len(windows) // (PROBE_SHARE + 1))
    fit, probe = windows[:-held], windows[-held:]
    measure_sensitivities(walk, probe, resources, resources.folder, False, progress)
    batches = calibration_batches(source, fit if calibrated else fit[:1], walk.batch_tokens)
    batches += [Batch(part, held_out=True) for part in split_windows(probe, walk.batch_tokens)]
    return measure_harms(walk, batches, calibrated, resources, resources.folder, progress)


def follow(source: Source, resources: Resources, windows: list[list[int]], calibrated: bool) -> None:
    """What a rank other than the first does during a search."""
    _harms(source, schedule(walkable_source(source)), mx.array(windows), calibrated, resources, silent)


def _earlier(folder: Path) -> Measurement | None:
    with suppress(MlxqError):  # absent or damaged
        found = cast(Measurement, read_json(folder / _FILE))
        notice("Using the sensitivities that an earlier search measured.")
        return found
    return None


def measurement(request: Request, text: CalibrationText, cost: Estimate, progress: Progress) -> Measurement:
    """An earlier search's, or else a new one."""
    source, calibrated = request.source, request.method.calibrates
    key = _hash(source.digest)
    folder = _cache_dir(source, text, calibrated) / key
    if (earlier := _earlier(folder)) is not None:
        return earlier
    cost.require()
    request.cluster.meet(source)
    with workspace(folder, "Another search is measuring this model. Waiting to use its result.") as space:
        if (earlier := _earlier(folder)) is not None:
            return earlier
        if shutil.disk_usage(space.root).free < cost.disk - space.used:
            raise MlxqError(
                f"The search needs {size_text(cost.disk)} of disk in {folder.parents[1]}. "
                "Make room, or set XDG_CACHE_HOME to a folder on another disk."
            )
        cost.announce("The search")
        space.claim(key)
        with discarded_if_spoiled(source, space):
            windows = text.windows(source, resources := Resources(cost.budget, space.root), progress)
            with request.cluster.share(
                source, resources, follow, windows=windows.tolist(), calibrated=calibrated
            ) as shared:
                found, routing = _harms(source, request.schedule, windows, calibrated, shared, progress)
        if broken := [path for path, harm in found.items() if not mx.isfinite(harm).all()]:
            space.clear()
            raise MlxqError(f"The sensitivity of {broken[0]} is not finite. Check the source for NaN values.")
        result = Measurement(harms={path: harm.tolist() for path, harm in found.items()}, routing=routing)
        (space.staged / _FILE).write_text(json.dumps(result))
        space.install()
    return result
