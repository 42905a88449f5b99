"""What the card says of towers and MTP heads."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from mlxq.output.card.markdown import code, shell, table
from mlxq.output.report import Report
from mlxq.source.architecture import needs_vlm
from mlxq.source.tensors import MTP_FILES, TOWERS_FILE

_PARTS = {
    "vision": ("Vision tower", "Reading images", (TOWERS_FILE,)),
    "audio": ("Audio tower", "Hearing audio", (TOWERS_FILE,)),
    "mtp": ("MTP head", "Speculative decoding", MTP_FILES),
}


def vlm_usage(report: Report, repo: str | None, flags: str) -> str:
    """The commands that run the folder in mlx-vlm."""
    asked = '--prompt "Why is the sky blue?"'
    if "vision" in report.get("parts", {}):
        asked = '--image photo.jpg --prompt "Describe this picture."'
    return shell("pip install mlx-vlm", f"mlx_vlm.generate --model {shlex.quote(repo or '.')}{flags} {asked}")


def parts_section(report: Report, config: Mapping[str, Any], repo: str | None, flags: str) -> Iterator[str]:
    """What the folder holds beside its text model, if anything."""
    if report.get("text_only") and report["dropped"]:
        yield "This is the text model alone: any towers and MTP head of the source were left out."
    if not (parts := report.get("parts")):
        return
    rows = []
    for role, (name, use, files) in _PARTS.items():
        if role in parts:
            bits = sorted({module["bits"] for module in report["modules"].values() if module["role"] == role})
            stored = f"{', '.join(map(str, bits))} bits" if bits else "as in the source"
            rows.append(
                [
                    name,
                    use,
                    stored,
                    f"{parts[role] / 1e6:,.1f} MB",
                    code(next((name for name in files if name in report["files"]), files[0])),
                ]
            )
    yield "## Beyond text"
    yield table(["Part", "For", "Weights", "Size", "File"], rows)
    if not needs_vlm(dict(config)):
        yield "mlx-lm loads the text model only, so these take none of its memory."
        if "vision" in parts:
            yield vlm_usage(report, repo, flags)


def part_runtimes(report: Report) -> Iterator[tuple[str, str, str]]:
    """Rows for the table of runtimes."""
    parts, tried = report.get("parts", {}), report["versions"].get("mlx-vlm")
    if tried:
        yield "mlx-vlm", "Loads, with its towers", f"run on this folder, with mlx-vlm {code(tried)}"
    elif parts.keys() - {"mtp"}:
        yield "mlx-vlm", "Not tried", "it was not installed, or could not load the source either"
    if "mtp" in parts:
        yield (
            "MTPLX",
            "Will not use the MTP head: it takes none from a file of its own",
            "read from its bug reports",
        )
        yield "mlx-vlm's MTP drafters", "Not tried", "they need the head under the name `mtp.safetensors`"
