"""Calibration on images: first the vision tower, then the language model on text and images together."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import mlx.core as mx
from PIL import Image

from mlxq.corpus.images import read_image
from mlxq.errors import MlxqError
from mlxq.grid import Grid
from mlxq.methods.blockwise import Metrics, calibrate
from mlxq.output.results import Result
from mlxq.packing import Packed
from mlxq.progress import Progress, notice
from mlxq.source.checkpoint import Source
from mlxq.upstream import vlm
from mlxq.walk.budget import Resources
from mlxq.walk.hooks import arrays_in
from mlxq.walk.schedule import Schedule
from mlxq.walk.vision import ProcessedImage, language_schedule, tower_schedule
from mlxq.walk.walkable import Batch
from mlxq.wording import argument, summary

LONGEST_SIDE = 1024
"""Pixels. Some processors would make a photo into more tokens than all of the text has."""

TOWER_VALUES = 20_000_000
"""Of pixels, about 32,000 patches. Many towers hold every block's output, which no budget can reach."""

_QUESTIONS = (
    "Describe this picture.",
    "What is shown here? Answer in one sentence.",
    "Read out any text that you can see.",
    "How many objects are there, and where are they?",
    "Write a caption for this image.",
    "What stands out most, and why?",
)


def _processor(source: Source) -> Callable[[Image.Image, str], ProcessedImage]:
    """The source's processor, which turns an image and a question into the model's inputs."""
    name = source.location.name
    if "vision" not in source.parts.roles.values():
        cause = (
            f"{argument('text_only', True)} leaves out the tower"
            if source.text_only
            else f"{name} is a text-only model"
        )
        raise MlxqError(
            f"Images cannot be calibrated on, since {cause}. Give {argument('calibration')} text alone."
        )
    if reason := source.parts.unloadable:
        raise MlxqError(f"Images cannot be calibrated on, since {reason}. Fix that, or leave them out.")
    model = source.parts.in_vlm(source.load(shapes_only=True), shapes_only=True)
    try:
        processor = vlm.load_processor(
            source.folder, source.config.get("eos_token_id"), source.trust_remote_code
        )
        vlm.image_inputs(model, processor, Image.new("RGB", (224, 224)), "")
    except Exception as error:
        raise MlxqError(
            f"Cannot use the image processor of {name} ({summary(error, 200)}). "
            "Put the model's processor files in its folder, or leave out the images."
        ) from error
    return lambda image, question: vlm.image_inputs(model, processor, image, question)


def _inputs(source: Source, files: Sequence[Path], tokens: int) -> list[ProcessedImage]:
    """The model's inputs for the first images, until their prompts reach `tokens`."""
    process, found, count = _processor(source), list[ProcessedImage](), 0
    for file in files:
        if count >= tokens:
            notice(
                f"Calibrating on {len(found):,} of the {len(files):,} images, which make {count:,} tokens. "
                f"A larger {argument('calibration_tokens')} takes more."
            )
            break
        image = read_image(file)
        image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
        try:
            found.append(process(image, _QUESTIONS[len(found) % len(_QUESTIONS)]))
        except ValueError as error:
            raise MlxqError(
                f"The model's processor refuses {file} ({summary(error)}). Leave it out."
            ) from error
        count += found[-1]["input_ids"].size
    return found


@dataclass(frozen=True)
class CalibrationImages:
    """The images of a run, and calibration on them. Modules have mlx-vlm's paths there."""

    inputs: list[ProcessedImage]
    paths: dict[str, str]
    """mlx-vlm's path of each module that it takes as it is."""
    tower: Schedule
    language: Schedule

    @classmethod
    def read(cls, source: Source, files: Sequence[Path], tokens: int) -> "CalibrationImages":
        inputs = _inputs(source, files, tokens)
        probe = min(inputs, key=lambda one: one["input_ids"].size)
        return cls(
            inputs, source.parts.vlm_paths, tower_schedule(source, probe), language_schedule(source, probe)
        )

    @property
    def tokens(self) -> int:
        return sum(one["input_ids"].size for one in self.inputs)

    @property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for array in arrays_in(self.inputs):
            digest.update(bytes(mx.contiguous(array)))
        return digest.hexdigest()

    def in_tower(self, path: str) -> bool:
        """Whether the tower's walk sees the inputs of this module."""
        return self.paths.get(path) in self.tower.first_with_input

    def _walk(
        self,
        schedule: Schedule,
        batches: Sequence[Batch],
        grids: Mapping[str, Grid],
        done: Mapping[str, Packed],
        *more: Any,
    ) -> Iterator[Result]:
        """`calibrate` for those of `grids` that `schedule` sees."""
        ours = {self.paths[path]: path for path in grids if path in self.paths}
        grids = {own: grids[path] for own, path in ours.items()}
        done = {own: done[path] for own, path in ours.items() if path in done}
        for result in calibrate(schedule, batches, grids, done, *more):
            yield replace(result, modules={ours[own]: found for own, found in result.modules.items()})

    def calibrate_tower(
        self, grids: Mapping[str, Grid], done: Mapping[str, Packed], resources: Resources, progress: Progress
    ) -> Iterator[Result]:
        def shown(_: str, finished: float, total: float) -> None:
            if total:
                progress("Calibrating the tower", finished, total)

        sizes = accumulate(sum(a.size for a in arrays_in(one.get("pixel_values"))) for one in self.inputs)
        count = max(1, sum(size <= TOWER_VALUES for size in sizes))
        return self._walk(self.tower, list(map(Batch, self.inputs[:count])), grids, done, resources, shown)

    def calibrate_language(
        self,
        text: Schedule,
        batches: Sequence[Batch],
        grids: Mapping[str, Grid],
        done: Mapping[str, Packed],
        resources: Resources,
        progress: Progress,
        metrics: Callable[[str], Metrics] | None,
    ) -> Iterator[Result]:
        """`text`, `batches` and `metrics` are what a run with no images has."""
        blocks = {
            self.language.owners.get(self.paths.get(path, "")): block for path, block in text.owners.items()
        }

        def renamed(stage: str) -> Metrics:
            found = metrics(block) if metrics and (block := blocks.get(stage)) else {}
            return {self.paths[path]: metric for path, metric in found.items() if path in self.paths}

        together = [*batches, *map(Batch, self.inputs)]
        return self._walk(self.language, together, grids, done, resources, progress, renamed)
