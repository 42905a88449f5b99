"""Load mlxq's GPTQ and AutoRound exports with the real tools, and compare logits.

It needs PyTorch. The tools may live in another environment:

    python scripts/check_exports.py DIR --python other-venv/bin/python

That one needs transformers, auto-round, gptqmodel and optimum. Each export goes to each loader of its format
but vLLM. Where its card says that the loader takes it, and only there, the logits must be those of plain
transformers, given the source with the weights that mlxq reads from the export. A second run reuses the
exports in DIR.
"""

import argparse
import json
import logging
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any
from unittest.mock import patch

from measuring import DENSE, local_copy

MIXED = {
    "*": 4,
    "@attention": {"bits": 8, "group_size": 32},
    "*layers.1.self_attn.o_proj": 16,
    "*layers.1.*down_proj": 3,
    "*layers.2.*down_proj": 2,
}


def symmetric(recipe: dict[str, Any]) -> dict[str, Any]:
    full = {key: {"bits": value} if isinstance(value, int) else value for key, value in recipe.items()}
    return {key: value | {"symmetric": True} if value["bits"] < 16 else value for key, value in full.items()}


def with_names_of(model: str, recipe: dict[str, Any]) -> dict[str, Any]:
    """Nemotron-H has attention or an MLP in each layer, not both."""
    names = {
        "*layers.1.self_attn.o_proj": "*layers.2.mixer.o_proj",
        "*layers.2.*down_proj": "*layers.0.*out_proj",
    }
    return {names.get(key, key): rule for key, rule in recipe.items()} if model == "nemotron_h" else recipe


RECIPES: dict[str, dict[str, Any]] = {
    **{str(bits): {"*": bits, "@head": 16} for bits in (2, 3, 4, 8)},
    **{f"{bits}-symmetric": symmetric({"*": bits, "@head": 16}) for bits in (3, 4)},
    "4-in-part": {"*": 4, "@head": 16, "*layers.1.self_attn.o_proj": 16},
    "mixed": MIXED,
    "mixed-symmetric": symmetric(MIXED),
    "symmetric-in-part": {"*": 4, "@head": 16, "@attention": {"bits": 4, "symmetric": True}},
}
FORMATS = ("auto-round", "gptq")
TOLERANCE = 0.01
"""Of the logits' spread. A zero point that is off by one gives over 1.

Where float16 alone takes the unquantized reference past this, it is counted from that distance.
"""

WHOLE = (DENSE, "qwen3_moe")
"""These get every recipe, and other models only two."""


def source_of(model: str, folder: Path) -> Path:
    """The folder of a model, or of a small random one if `model` is a model type."""
    from reference_models import model_types, save_reference

    if model not in model_types():
        return local_copy(model)
    if not (source := folder / model / "source").exists():
        save_reference(model, "", source)
    return source


def write_reference(source: Path, export: Path, folder: Path) -> None:
    """The source in float32, with the export's weights as mlxq reads them."""
    import mlx.core as mx

    from mlxq.evaluation.readback import read_back
    from mlxq.packing import take_packed
    from mlxq.source.checkpoint import Source

    original = Source(source)
    tensors, grids = read_back(Source(export))
    decoded = {f"{path}.weight": take_packed(tensors, path, grid).decode() for path, grid in grids.items()}
    # Translation only moves values, so its transpose takes them back to the source's layout.
    own = {name: array.astype(mx.float32) for name, array in original.contents.load().items()}
    moved = original.translate(own)
    changes = [decoded[name] - moved[name] for name in decoded]

    def translate(*arrays: mx.array) -> list[mx.array]:
        weights = original.translate(dict(zip(own, arrays, strict=True)))
        return [weights[name] for name in decoded]

    _, back = mx.vjp(translate, list(own.values()), changes)
    folder.mkdir(exist_ok=True)
    shutil.copyfile(source / "config.json", folder / "config.json")
    weights = {name: own[name] + change for name, change in zip(own, back, strict=True)}
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "pt"})


def run_loader(loader: str, exports: list[Path]) -> None:
    """Save each export's logits beside it. Loaders patch transformers, so each has a process of its own."""
    import torch
    import transformers

    tokens = torch.randint(3, 256, (1, 24), generator=torch.Generator().manual_seed(0))
    for export in exports:
        try:
            if loader == "GPTQModel":
                from gptqmodel import GPTQModel

                with patch("transformers.AutoProcessor.from_pretrained"):  # the random models have none
                    model = GPTQModel.load(
                        str(export), device="cpu", backend="torch", dtype=torch.float16
                    ).model
            else:
                dtype = torch.float32 if loader == "reference" else torch.float16
                sees = "vision_config" in json.loads((export / "config.json").read_text())
                kind = getattr(transformers, f"AutoModelFor{'ImageTextToText' if sees else 'CausalLM'}")
                model = kind.from_pretrained(export, dtype=dtype, device_map="cpu")
            with torch.no_grad():
                result = model(input_ids=tokens, use_cache=False).logits[0, :, :256].float().tolist()
        except Exception as error:
            result = f"{type(error).__name__}: {error}"[:300]
        export.with_name(f"{export.name}.{loader}.json").write_text(json.dumps(result))


def distance(export: Path, loader: str) -> float | str:
    """The RMS difference from the reference's logits over their spread, or why the loader failed."""
    import numpy as np

    files = export.with_name(f"{export.name}.{loader}.json"), export.with_name("reference.reference.json")
    found, expected = (json.loads(file.read_text()) for file in files)
    if failure := next((result for result in (found, expected) if isinstance(result, str)), None):
        return failure
    # Rounding to 16 bits sends the odd token to another expert, which a median passes over.
    return float(np.median(np.sqrt(np.mean((np.array(found) - expected) ** 2, -1)) / np.std(expected, -1)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--python", default=sys.executable, help="a Python that has the tools")
    parser.add_argument("--models", nargs="+", help="folders, Hub ids, model types")
    parser.add_argument("--recipes", nargs="+", choices=list(RECIPES))
    parser.add_argument("--method", default="rtn", help="how mlxq rounds")
    parser.add_argument("--load", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    folder = arguments.folder
    if arguments.load:
        run_loader(arguments.load[0], [Path(name) for name in arguments.load[1:]])
        return 0

    import mlxq
    from mlxq.exporting import gptq_sink
    from mlxq.exporting.writers.loaders import TRIED

    logging.getLogger("mlxq").setLevel(logging.ERROR)
    jobs: dict[tuple[str, str], list[Path]] = defaultdict(list)
    refusals: dict[tuple[Path, str], str | None] = {}
    for model in arguments.models or [DENSE if kind == "llama" else kind for kind in TRIED]:
        source = source_of(model, folder)
        for name in arguments.recipes or (RECIPES if model in WHOLE else ["mixed", "4-in-part"]):
            case = folder / Path(model).name / name
            for format in FORMATS:
                settings = {"recipe": with_names_of(model, RECIPES[name]), "method": arguments.method}
                with patch.object(gptq_sink, "require_loader"):  # what is refused must fail indeed
                    export = mlxq.export(source, case / format, format=format, **settings)
                loaders = json.loads((export / "mlxq-report.json").read_text())["export"]["loaders"]
                for loader in loaders.keys() - {"vLLM"}:
                    jobs[loader, format].append(export)
                    refusals[export, loader] = loaders[loader]
            write_reference(source, export, case / "reference")
            for loader in ("reference", "float16"):
                jobs[loader, ""].append(case / "reference")
    with (folder / "tools.log").open("w") as log:
        for (loader, _), exports in jobs.items():
            command = [arguments.python, __file__, folder, "--load", loader, *exports]
            environment = os.environ | {"TORCHDYNAMO_DISABLE": "1"}
            subprocess.run(command, stdout=log, stderr=log, check=True, env=environment)
    failures = loads = 0
    for (export, loader), refusal in sorted(refusals.items()):
        result, floor = distance(export, loader), distance(export.with_name("reference"), "float16")
        allowance = floor if not isinstance(floor, str) and floor > TOLERANCE else 0
        right = not isinstance(result, str) and result <= TOLERANCE + allowance
        failures += (wrong := right == bool(refusal))
        loads += right
        verdict = "CARD IS WRONG" if wrong else "loads" if right else "fails, as told"
        shown = result if isinstance(result, str) else f"{result:.4f}"
        print(f"{export.relative_to(folder)!s:52}{loader:14}{verdict:16}{shown}")
    print(f"{loads} of {len(refusals)} load, and the card is wrong about {failures}.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
