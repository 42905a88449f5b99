"""A whole distillation, as every rank runs it: the student writes, the source labels, the student trains."""

import shutil
from dataclasses import asdict, dataclass, replace
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from mlxq.corpus.selfwritten import draws_for
from mlxq.grid import Grid
from mlxq.methods.distilled.labels import Labels, label
from mlxq.methods.distilled.optimizer import Optimizer, Trainable
from mlxq.methods.distilled.sampling import Sampler
from mlxq.methods.distilled.student import Student, Tensors
from mlxq.methods.distilled.text import TrainingText
from mlxq.methods.distilled.trainer import Outcome, Trainer
from mlxq.progress import Progress
from mlxq.source.survey import quantize_modules
from mlxq.walk import store
from mlxq.walk.budget import Resources
from mlxq.walk.schedule import Schedule


@dataclass(frozen=True)
class Setup:
    grids: dict[str, Grid]
    lookups: list[str]
    """The embeddings that are not also the head."""
    trained: Trainable
    text: TrainingText
    cache_bytes: int
    """Of one window's KV cache."""

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"text": asdict(self.text) | {"windows": self.text.windows.tolist()}}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Setup":
        grids = {path: Grid(**grid) for path, grid in data["grids"].items()}
        text = TrainingText(**data["text"] | {"windows": np.array(data["text"]["windows"], np.int32)})
        return cls(grids, data["lookups"], Trainable(**data["trained"]), text, data["cache_bytes"])


def distil(
    schedule: Schedule, setup: Setup, start: Tensors, resources: Resources, progress: Progress
) -> Outcome:
    """Train the checkpoint whose lazy tensors rank 0 gives as `start`, and use those up.

    Rank 0's folder keeps the state for a later run, and the best state's tensors in the file `best`.
    """
    budget, root, ranks = resources.budget, resources.folder, resources.ranks
    outline = schedule.walkable.outline or schedule.walkable.load
    assert root
    # Text and labels are those of one rank's share, which depends on the number of ranks.
    (folder := root / f"share-of-{ranks.size}").mkdir(exist_ok=True)
    for stale in set(root.glob("share-of-*")) - {folder}:
        shutil.rmtree(stale)
    quantize_modules(model := outline(), setup.grids)
    tensors: Tensors = {}
    for name, _ in tree_flatten(model.parameters()):  # one at a time, so that no GPU work waits on the disk
        mx.eval(held := {} if ranks.rank else {name: start.pop(name)})
        tensors |= ranks.exchange(held)[0]
    text, own = setup.text.share(ranks.rank, ranks.size)
    draws = draws_for(mx.array(setup.text.windows))[mx.array(own)]
    with budget.enforced():
        writer = Sampler(outline(), tensors, setup.grids, setup.cache_bytes, budget)
        text = replace(
            text, windows=writer.fill(text.windows, draws, store.file_of(folder, "text"), progress)
        )
        del writer
        label(schedule, text.windows, budget, folder, progress)
        student = Student(outline(), tensors, setup.grids, setup.lookups)
        optimizer, labels = Optimizer(student, setup.trained, ranks), Labels(schedule, budget, folder)
        return Trainer(student, optimizer, text, labels, ranks, root).train(progress)
