"""Which repo a folder may go to, and which of its files go."""

import hashlib
import json
import re
from collections.abc import Collection
from pathlib import Path
from urllib.parse import unquote

import huggingface_hub as hub

from mlxq.errors import MlxqError
from mlxq.output.card.file import EVALUATION, FAMILY, card_image
from mlxq.output.card.quality import FAMILY_PLOT
from mlxq.output.card.sections import IMAGE
from mlxq.output.folder import gate_of
from mlxq.output.remote import Remote
from mlxq.output.report import RECIPE, REPORT, Report, SourceReport
from mlxq.progress import notice
from mlxq.source.checkpoint import Source
from mlxq.source.side_files import cleaned_settings, has_known_name, is_licence, side_files
from mlxq.source.tensors import GPTQ_SETTINGS_FILES
from mlxq.source.terms import CARD
from mlxq.wording import argument, command

_WEIGHTS = re.compile(r"(model[^/]*|towers|mtp)\.safetensors(\.index\.json)?|mtp\.weights")


def refuse_source(repo: str, source_repo: str | None) -> None:
    if source_repo and repo.lower() == source_repo.lower():
        raise MlxqError(f"{repo} is the repo that the model came from. Choose another, such as {repo}-mlx.")


def refuse_public(remote: Remote, asked: bool) -> None:
    """Stop if a repo that must be private is not. Privacy was `asked` for, or else follows the source's."""
    if remote.is_public():
        cause = "" if asked else ", and the model's source is private or gated"
        other = (
            f"leave out {argument('private', True)}" if asked else f"use {command('publish', public=True)}"
        )
        raise MlxqError(
            f"{remote.repo} exists and is public{cause}. Make it private in its settings, or {other}."
        )


def is_restricted(source: Source) -> bool:
    """Whether the source is known not to be open to everyone."""
    return bool(source.location.private or gate_of(source))


def source_access(source: SourceReport) -> tuple[bool, str | None]:
    """Whether the source is private, and its gate. The Hub is asked where the report does not know."""
    if source["repo"] and source.get("private") is None:
        return Remote(source["repo"]).access()
    return bool(source.get("private")), source.get("gated")


def holds_foreign_model(files: Collection[str]) -> bool:
    """Whether a repo with these files holds a model that mlxq did not write."""
    return REPORT not in files and any(map(_WEIGHTS.fullmatch, files))


def check_destination(
    repo: str,
    source_repo: str | None,
    *,
    private: bool = False,
    may_replace: bool = True,
    restricted: bool = False,
) -> None:
    """Stop, before any slow work, if a model from `source_repo` could not be published to `repo`."""
    remote = Remote(repo)
    refuse_source(repo, source_repo)
    remote.check_access()
    if private or restricted:
        refuse_public(remote, private)
    if not may_replace and holds_foreign_model(remote.files()):
        raise MlxqError(
            f"{repo} holds a model that mlxq did not write. Pass {argument('force', True)} to replace it, "
            f"or publish under another name with {command('publish')}."
        )


def files_to_upload(folder: Path, report: Report, card: str) -> dict[str, Path | bytes]:
    """What mlxq wrote, licences, and what the card links to. Anything else in the folder may be private."""
    linked = {unquote(name) for name in re.findall(r"""(?:\]\(|src=["'])(?:\./)?([^)"'\s]+)""", card)}
    own = {"config.json", RECIPE, *GPTQ_SETTINGS_FILES.values(), *side_files(folder)}
    checksums = {
        name: digest for name, digest in report["files"].items() if name in own or _WEIGHTS.fullmatch(name)
    }
    wanted = {*checksums, REPORT, RECIPE, EVALUATION, FAMILY, CARD, IMAGE, *linked}
    found = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    visible = {name: path for name, path in found.items() if not re.search(r"(^|/)(\.|__pycache__)", name)}
    files: dict[str, Path | bytes] = {n: p for n, p in visible.items() if n in wanted or is_licence(n)}
    if others := sorted(set(visible) - set(files)):
        more = f" and {len(others) - 5} more" if len(others) > 5 else ""
        notice(
            f"Leaving out {', '.join(others[:5])}{more}: not part of the model, and not linked from its card."
        )
    # An earlier release copied more of the source's files, and the local paths in them.
    for name in checksums:
        if cleaned := cleaned_settings(folder / name):
            files[name], checksums[name] = cleaned, hashlib.sha256(cleaned).hexdigest()
    if checksums != report["files"]:
        files[REPORT] = (json.dumps(report | {"files": checksums}, indent=1) + "\n").encode()
    files[CARD] = card.encode()
    if IMAGE not in files:
        files[IMAGE] = card_image(folder)
    return dict(sorted(files.items()))


def refuse_token(files: dict[str, Path | bytes]) -> None:
    token = hub.get_token() or ""
    if len(token) < 20:  # a placeholder, which any text may hold by chance
        return
    for name, content in files.items():
        if _WEIGHTS.fullmatch(name):
            continue
        if token.encode() in (content if isinstance(content, bytes) else content.read_bytes()):
            raise MlxqError(f"{name} holds your Hub token. Take it out before you publish.")


def is_stale(name: str) -> bool:
    """Whether a loader would read this file of an earlier model along with the new one."""
    tokenizer = has_known_name(name) and not is_licence(name)
    return (
        bool(_WEIGHTS.fullmatch(name))
        or name in (EVALUATION, FAMILY, FAMILY_PLOT, *GPTQ_SETTINGS_FILES.values())
        or tokenizer
    )
