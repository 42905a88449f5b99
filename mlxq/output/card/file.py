"""README.md of an output folder. mlxq owns the part between two marks; the rest is the user's."""

import re
from pathlib import Path
from typing import Any

from huggingface_hub import CardData, ModelCard, ModelCardData

from mlxq.disk import write_atomically
from mlxq.errors import MlxqError
from mlxq.output.card.bitmap import bit_map_png
from mlxq.output.card.sections import IMAGE, card_body
from mlxq.output.report import RECIPE, Report, read_report
from mlxq.progress import notice
from mlxq.source.tensors import read_json
from mlxq.source.terms import CARD, LICENCE_KEYS, inherited_metadata, is_inherited, read_card
from mlxq.wording import command

EVALUATION = "mlxq-eval.json"
FAMILY = "mlxq-ladder.json"

_BEGIN = "<!-- mlxq:begin (mlxq rewrites this part; add your own text before it or after mlxq:end) -->"
_END = "<!-- mlxq:end -->"
# From the last opening mark before the closing one, so that a stray mark never takes a user's text with it.
_OURS = re.compile(r"^<!-- mlxq:begin(?:(?!^<!-- mlxq:begin).)*?^<!-- mlxq:end -->", re.MULTILINE | re.DOTALL)
_OF_THE_SOURCE = ("base_model", "base_model_relation", "pipeline_tag", "library_name")


def _metadata(report: Report, source_folder: Path | None) -> dict[str, Any]:
    base, form = report["source"]["repo"], report.get("export", {}).get("format")
    return ModelCardData(
        library_name="transformers" if form else "mlx",
        pipeline_tag="image-text-to-text" if "vision" in report.get("parts", {}) else "text-generation",
        tags=[form or "mlx", "mlxq"],
        base_model=base,
        base_model_relation="quantized" if base else None,
    ).to_dict() | (inherited_metadata(source_folder) if source_folder else {})


def _body(folder: Path, report: Report, repo: str | None) -> str:
    evaluation, family = (
        read_json(folder / n) if (folder / n).exists() else None for n in (EVALUATION, FAMILY)
    )
    try:
        return card_body(
            report, read_json(folder / "config.json"), read_json(folder / RECIPE), evaluation, family, repo
        )
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise MlxqError(
            f"The report, {EVALUATION} or {FAMILY} of {folder.name} is damaged ({error!r}). "
            f"Run {command('verify')}, then {command('evaluate', save=True)}."
        ) from error


def card_text(
    folder: Path,
    source_folder: Path | None = None,
    *,
    renew: bool = False,
    repo: str | None = None,
    published: Path | None = None,
) -> str:
    """The folder's card, refreshed. `published` is the card that `repo` has now, edits included.

    With `renew`, the card was written for another source, whose licence, gate and name it must not keep.
    """
    report = read_report(folder)
    metadata, text = read_card(folder / CARD)
    if renew:
        metadata = {k: v for k, v in metadata.items() if not (is_inherited(k) or k in _OF_THE_SOURCE)}
    if published and _OURS.search((theirs := read_card(published))[1]):
        stale = LICENCE_KEYS if "license" in metadata else ()
        metadata |= {key: value for key, value in theirs[0].items() if key not in (*metadata, *stale)}
        added_here, added_there = (_OURS.sub("", part).strip() for part in (text, theirs[1]))
        if not added_here:
            text = theirs[1]
        elif added_there not in added_here:
            notice(
                f"The text around mlxq's part of the card in {repo} gives way to that of the local {CARD}."
            )
    metadata |= {key: value for key, value in _metadata(report, source_folder).items() if key not in metadata}
    ours = f"{_BEGIN}\n\n{_body(folder, report, repo)}\n\n{_END}"
    text, found = _OURS.subn(lambda _: ours, text, count=1)
    if not found:
        text = f"{text.rstrip()}\n\n{ours}\n".lstrip("\n")
    card = ModelCard(f"---\n{{}}\n---\n{text}")
    card.data = CardData(**metadata)  # type: ignore[assignment]
    return card.content


def card_image(folder: Path) -> bytes:
    report = read_report(folder)
    bits = {path: module["bits"] for path, module in report["modules"].items()}
    return bit_map_png(dict.fromkeys(report["kept"]) | bits)


def check_card(folder: Path) -> None:
    """Stop if the folder's report or the metadata of its card would keep the card from being refreshed."""
    read_report(folder)
    read_card(folder / CARD)


def base_models(folder: Path) -> list[str]:
    """The repos that the folder's card names as its origin."""
    named = read_card(folder / CARD)[0].get("base_model")
    return [name for name in (named if isinstance(named, list) else [named]) if isinstance(name, str)]


def write_card(folder: Path, source_folder: Path | None = None, *, renew: bool = False) -> None:
    """Write or refresh the card and its image. Licence and language come from `source_folder`'s card."""
    write_atomically(folder / CARD, card_text(folder, source_folder, renew=renew).encode())
    write_atomically(folder / IMAGE, card_image(folder))
