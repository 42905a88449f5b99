"""Hold mlxq to transformers, on a small random model of every type that both transformers and mlx-lm have.

transformers builds, runs and saves each model. Its logits are compared with mlx-lm's for the source as mlxq
reads it, and for mlxq's 8-bit folder as stock mlx-lm loads it, or where that is known to be wrong, as
mlxq does. Then the model is calibrated and searched, and a MoE is run with one slot a layer for its experts.
Needs the extra `reference`. Exits with 1 if anything crashes, or differs with no notice.

    python scripts/check_architectures.py --quick
    python scripts/check_architectures.py --table docs/architectures.md
"""

import argparse
import json
import logging
import os
import re
import sys
import tempfile
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from logging.handlers import BufferingHandler
from pathlib import Path

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
from mlx_lm.models.cache import make_prompt_cache
from reference_models import TOKENS, VARIANTS, model_types, other_settings, save_reference

import mlxq
from mlxq.runtime.experts import DiskExperts, stored_experts
from mlxq.source.checkpoint import Source
from mlxq.source.opening import open_model
from mlxq.source.survey import is_expert_stack
from mlxq.wording import summary

QUICK = (
    *("llama", "llama4", "mistral3", "mixtral", "qwen2", "qwen3_moe", "qwen3_5_moe", "qwen3_vl", "gemma3"),
    *("gemma4", "phi3", "granitemoehybrid", "glm4_moe", "deepseek_v3", "gpt_oss", "olmo3", "lfm2_moe"),
    *("exaone4", "cohere2", "nemotron_h"),
)
STEPS = ("float", "8 bits", "calibrated", "search", "on disk")
BITS = {"8 bits": 8, "calibrated": 6}
TOLERANCE = 0.003
"""Of the median over positions of the logits' relative error, beyond twice what MLX's own rounding costs."""

CALIBRATION_TOKENS = 512
TABLE_MARK = "<!-- Written by scripts/check_architectures.py -->\n"


@dataclass(frozen=True)
class Outcome:
    kind: str
    """`same`, `differs` (with a notice), `refused`, or `FAILS`."""
    detail: str = ""
    error: float = 0.0


@contextmanager
def caught_notices() -> Iterator[list[logging.LogRecord]]:
    log, handler = logging.getLogger("mlxq"), BufferingHandler(sys.maxsize)
    log.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        log.removeHandler(handler)


def logits_of(model: nn.Module) -> np.ndarray:
    return np.array(model(mx.array(TOKENS), cache=make_prompt_cache(model))[0].astype(mx.float32))


def logit_error(model: nn.Module, reference: np.ndarray) -> float:
    """Over the positions that `reference` has."""
    errors = np.linalg.norm(logits_of(model)[: len(reference)] - reference, axis=-1) / np.linalg.norm(
        reference, axis=-1
    )
    return float(np.median(errors))


def rounding_error(source: Path, bits: int, group: int) -> float:
    """What `mx.quantize` costs this model. Random models differ tenfold in how they amplify it."""
    model = Source(source).load()
    exact = logits_of(model)
    for module in model.modules():
        if hasattr(module, "to_quantized") and "weight" in module and module.weight.shape[-1] % group == 0:
            packed = mx.quantize(module.weight, group, bits)
            module.weight = mx.dequantize(*packed, group_size=group, bits=bits)
    return logit_error(model, exact)


def steps_of(model: nn.Module) -> np.ndarray:
    """The logits of a prompt and of a reply, alone and in a batch."""
    found = []
    for rows in (mx.array(TOKENS)[:, :16], mx.array(TOKENS)[:, :32].reshape(2, 16)):
        cache = make_prompt_cache(model)
        found += [model(part, cache=cache).flatten() for part in mx.split(rows, [13, 14, 15], 1)]
    return np.array(mx.concatenate(found))


def check_on_disk(source: Path) -> Outcome | None:
    """Whether the fewest slots give the logits of the resident model. None for a model with no experts."""
    if not any(map(is_expert_stack, Source(source).build().modules())):
        return None
    with tempfile.TemporaryDirectory() as scratch:
        mlxq.quantize(source, output=(output := Path(scratch, "output")), bits=8, method="rtn")
        opened = open_model(output, None, False)
        expected, model = steps_of(opened.lazy.load()), opened.lazy.load()
        if not (experts := DiskExperts(opened, model, stored_experts(model))).sizes:
            return Outcome(
                "resident", "Its experts are not in mlx-lm's switch layers, so they stay in memory."
            )
        experts.attach()
        with closing(experts):
            experts.resize(0)
            error = float(np.abs(steps_of(model) - expected)[np.isfinite(expected)].max())
    return Outcome("same" if error <= 1e-4 else "FAILS", "", error)


def run_step(step: str, source: Path, reference: np.ndarray, output: Path) -> float:
    if step == "float":
        return logit_error(Source(source).load(), reference)
    if step == "search":  # it walks the model alike for every method, and this one takes half the time
        found = mlxq.search(
            source, target_bits=12, method="rtn", calibration_tokens=CALIBRATION_TOKENS, text_only=True
        )
        return 0.0 if found.predicted_kl is not None and np.isfinite(found.predicted_kl) else np.nan
    if step == "8 bits":
        mlxq.quantize(source, output=output, bits=BITS[step], method="rtn")
    else:
        report = mlxq.quantize(source, output=output, bits=BITS[step], calibration_tokens=CALIBRATION_TOKENS)
        assert any(module["solver"] == "calibrated" for module in report["modules"].values())
    stock = mlx_lm.load(str(output))[0]
    return logit_error(
        open_model(output, None, False).lazy.load() if Source(source).stock_faults else stock, reference
    )


def check(step: str, source: Path, reference: np.ndarray) -> Outcome:
    with tempfile.TemporaryDirectory() as scratch, caught_notices() as records:
        os.environ["XDG_CACHE_HOME"] = scratch
        try:
            error = run_step(step, source, reference, Path(scratch, "output"))
        except mlxq.MlxqError as refusal:
            return Outcome(
                "refused", str(refusal).replace(f"{source.parent}/", "").replace(f"{scratch}/", "")
            )
        except (Exception, SystemExit) as failure:
            if "No Metal" in str(failure):
                return Outcome("refused", "mlx-lm runs it on a Mac only.")
            return Outcome("FAILS", traceback.format_exc(-4))
    # Two group sizes, since a rounding that happens to change no token's experts costs far less than most.
    costs = (rounding_error(source, BITS[step], group) for group in (32, 64) if step in BITS)
    if error <= TOLERANCE or any(error <= TOLERANCE + 2 * cost for cost in costs):
        return Outcome(
            "same", " ".join(f"Stock mlx-lm {fault}." for fault in Source(source).stock_faults), error
        )
    said = [text for record in records if "may differ" in (text := record.getMessage())]
    return Outcome("differs", " ".join(said), error) if said else Outcome("FAILS", "with no notice", error)


def check_type(model_type: str, steps: list[str], variants: list[str], models: Path) -> dict[str, Outcome]:
    """By column of the table. Only the first variant is calibrated and searched."""
    outcomes: dict[str, Outcome] = {}
    for variant in variants:
        folder = models / f"{model_type}-{variant.replace(' ', '-')}"
        try:
            reference = save_reference(model_type, variant, folder)
        except Exception as error:
            if variant == VARIANTS[0]:
                return {variant: Outcome("FAILS", traceback.format_exc(-4))}
            print(f"{model_type:22}{variant:12}transformers has no such model: {summary(error)}")
            continue
        if reference is None:
            continue
        for step in steps if variant == VARIANTS[0] else [s for s in steps if s in ("float", "8 bits")]:
            if not (
                outcome := check_on_disk(folder) if step == "on disk" else check(step, folder, reference)
            ):
                continue
            print(f"{model_type:22}{variant:12}{step:12}{outcome.kind:9}{outcome.error:7.4f}", outcome.detail)
            column = variant if step in ("float", "8 bits") else step
            if column not in outcomes or outcomes[column].kind == "same" or outcome.kind == "FAILS":
                outcomes[column] = outcome
            if outcome.kind in ("refused", "FAILS") and column == variant:
                break
    return outcomes


def check_settings(model_type: str) -> bool:
    """Whether each setting, changed alone, is followed or else named."""
    sound = True
    for change in other_settings(model_type):
        with tempfile.TemporaryDirectory() as scratch:
            try:
                reference = save_reference(
                    model_type, VARIANTS[0], folder := Path(scratch, "model"), **change
                )
            except Exception:  # transformers itself cannot build or run it
                continue
            if reference is not None and np.isfinite(reference).all():
                outcome = check("float", folder, reference)
                print(f"{model_type:22}{outcome.kind:9}{outcome.error:7.4f}", change, outcome.detail)
                sound &= outcome.kind != "FAILS"
    return sound


def read_results(path: Path | None) -> dict[str, dict[str, Outcome]]:
    """A type's last line counts."""
    lines = path.read_text().splitlines() if path and path.exists() else []
    return {
        model_type: {column: Outcome(**outcome) for column, outcome in outcomes.items()}
        for model_type, outcomes in map(json.loads, lines)
    }


def add_result(path: Path, model_type: str, outcomes: dict[str, Outcome]) -> None:
    with path.open("a") as file:
        print(json.dumps([model_type, {column: asdict(o) for column, o in outcomes.items()}]), file=file)


def table(results: dict[str, dict[str, Outcome]]) -> str:
    columns = [*VARIANTS, "calibrated", "search", "on disk"]
    rows = [["model type", *columns, "what mlxq says"], ["---"] * (len(columns) + 2)]
    for model_type, outcomes in results.items():
        words = defaultdict(lambda: "", {column: outcome.kind for column, outcome in outcomes.items()})
        words["search"] = words["search"].replace("same", "runs")
        sentences = (part for o in outcomes.values() for part in re.split(r"(?<=\.) ", o.detail) if part)
        said = " ".join(dict.fromkeys(sentences))
        rows.append([f"`{model_type}`", *(words[column] for column in columns), said.replace("|", "\\|")])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("types", nargs="*", help="model types; all by default")
    parser.add_argument("--quick", action="store_true", help="twenty families, none refused as saved")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS)
    parser.add_argument("--keep", type=Path, help="a folder for the saved models, which later runs use again")
    parser.add_argument("--table", type=Path, help="a page whose table to rewrite")
    parser.add_argument("--results", type=Path, help="a file to add each type's result to, and to go on from")
    parser.add_argument("--settings", action="store_true", help="instead, change each setting in turn")
    options = parser.parse_args()
    logging.getLogger("mlxq").propagate = False
    logging.getLogger("mlxq").addHandler(logging.NullHandler())
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    types = options.types or (QUICK if options.quick else model_types())
    if options.settings:
        return int(bool([model_type for model_type in types if not check_settings(model_type)]))
    variants = options.variants or list(VARIANTS[:2] if options.quick else VARIANTS)
    earlier = {} if options.types else read_results(options.results)
    results = {}
    for model_type in types:
        if model_type in earlier:
            results[model_type] = earlier[model_type]
            continue
        with tempfile.TemporaryDirectory() as scratch:
            results[model_type] = check_type(
                model_type, options.steps, variants, options.keep or Path(scratch)
            )
        if options.results:
            add_result(options.results, model_type, results[model_type])
    if options.table:
        options.table.write_text(options.table.read_text().split(TABLE_MARK)[0] + TABLE_MARK + table(results))
    right = sum(VARIANTS[0] in found and found[VARIANTS[0]].kind == "same" for found in results.values())
    needed = (VARIANTS[0], "calibrated", "search") if options.quick else ()
    failed = [
        name
        for name, found in results.items()
        if any(o.kind == "FAILS" or (o.kind == "refused" and column in needed) for column, o in found.items())
    ]
    print(
        f"{right} of {len(results)} types give transformers' logits. Failed: {', '.join(failed) or 'none'}."
    )
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
