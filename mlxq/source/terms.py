"""What a source's card says that also binds a quantized copy: its licence, its gate and its languages."""

import re
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub.repocard import REGEX_YAML_BLOCK, RepoCard

from mlxq.errors import MlxqError
from mlxq.progress import notice
from mlxq.textfile import read_text

CARD = "README.md"
ADAPTER_CARD = "adapter_README.md"
"""In the folder of an adapter that is laid over its base, whose own card is `CARD`."""

GATE_PREFIX = "extra_gated_"
LICENCE_KEYS = ("license", "license_name", "license_link")
_PERMISSIVE = re.compile(r"apache-2\.0|mit|bsd.*|isc|cc0-1\.0|unlicense")
_LIMIT_BYTES = 16 << 20

Metadata = dict[str, Any]


def read_card(file: Path) -> tuple[Metadata, str]:
    """The metadata and the text."""
    content = read_text(file, _LIMIT_BYTES) if file.exists() and file.stat().st_size else ""
    if not REGEX_YAML_BLOCK.search(content):
        return {}, content
    try:
        card = RepoCard(content)  # unlike ModelCard, it keeps every field as it was written
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        reason = " ".join(str(error).split())[:160]
        raise MlxqError(
            f"The metadata at the top of {file.name} is not valid YAML ({reason}). Fix it."
        ) from error
    return card.data.to_dict(), card.text


def is_inherited(key: str) -> bool:
    return key in (*LICENCE_KEYS, "language") or key.startswith(GATE_PREFIX)


def _terms(file: Path) -> Metadata:
    try:
        metadata, _ = read_card(file)
    except MlxqError:
        notice(f"The source's {CARD} cannot be read. Add its licence to the new card before you publish.")
        return {}
    fields = {key: value for key, value in metadata.items() if str(key).startswith(GATE_PREFIX)}
    for key in (*LICENCE_KEYS, "language"):
        listed = isinstance(value := metadata.get(key), list)
        # YAML reads Norwegian's code as false.
        items = ["no" if item is False else item for item in (value if isinstance(value, list) else [value])]
        if items and all(isinstance(item, str) for item in items):
            fields[key] = items if listed else items[0]
    return fields


def _licence_name(terms: Metadata) -> str:
    name = terms.get("license_name") or terms.get("license") or ""
    return "-or-".join(name) if isinstance(name, list) else name


def licences(folder: Path) -> list[str]:
    """The names of the licences that bind the model in `folder`: its own, or its base's and its adapter's."""
    return [n for n in dict.fromkeys(_licence_name(_terms(folder / c)) for c in (CARD, ADAPTER_CARD)) if n]


def inherited_metadata(folder: Path) -> Metadata:
    """The fields that the card of a quantized copy takes over. Under two licences it claims the stricter."""
    base, adapter = _terms(folder / CARD), _terms(folder / ADAPTER_CARD)
    ours, theirs = _licence_name(base), _licence_name(adapter)
    if theirs in ("", ours) or _PERMISSIVE.fullmatch(theirs):
        licence = base
    elif not ours or _PERMISSIVE.fullmatch(ours):
        licence = adapter
    else:
        licence = {
            "license": "other",
            "license_name": re.sub("[^a-z0-9.]+", "-", f"{ours} and {theirs}".lower()),
        }
    others = {key: value for key, value in (adapter | base).items() if key not in LICENCE_KEYS}
    return {key: licence[key] for key in LICENCE_KEYS if key in licence} | others
