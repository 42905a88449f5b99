"""Upload a verified folder to the Hub."""

import hashlib
import json
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import huggingface_hub as hub

from mlxq.checkpoint.remote import Remote
from mlxq.checkpoint.report import RECIPE, REPORT, Report, SourceReport, read_report
from mlxq.checkpoint.scratch import scratch_folder
from mlxq.checkpoint.side_files import (
    cleaned_settings,
    has_known_name,
    is_licence,
    side_files,
)
from mlxq.checkpoint.source import Source
from mlxq.errors import MlxqError
from mlxq.jobs.folder import gate_of
from mlxq.jobs.longrun import long_run
from mlxq.jobs.verify import verify
from mlxq.presentation.card import CARD, EVALUATION, FAMILY, base_models, card_image, card_text
from mlxq.presentation.quality import FAMILY_PLOT
from mlxq.presentation.sections import IMAGE
from mlxq.progress import Progress, notice, silent
from mlxq.version import __version__
from mlxq.wording import argument, command

_WEIGHTS = re.compile(r"(model[^/]*|towers|mtp)\.safetensors(\.index\.json)?")
_SETTINGS = ("quantize_config.json", "quantization_config.json")


@dataclass(frozen=True)
class Publication:
    url: str
    added: dict[str, int]
    """The bytes of each file that is put into the repo, new or not."""
    removed: list[str]

    def __repr__(self) -> str:
        return f"<Publication {self.url}: {len(self.added)} files added, {len(self.removed)} removed>"


def _refuse_source(repo: str, source_repo: str | None) -> None:
    if source_repo and repo.lower() == source_repo.lower():
        raise MlxqError(f"{repo} is the repo that the model came from. Choose another, such as {repo}-mlx.")


def _refuse_public(remote: Remote, asked: bool) -> None:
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


def _access(source: SourceReport) -> tuple[bool, str | None]:
    """Whether the source is private, and its gate. The Hub is asked where the report does not know."""
    if source["repo"] and source.get("private") is None:
        return Remote(source["repo"]).access()
    return bool(source.get("private")), source.get("gated")


def _is_foreign(files: Collection[str]) -> bool:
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
    _refuse_source(repo, source_repo)
    remote.check_access()
    if private or restricted:
        _refuse_public(remote, private)
    if not may_replace and _is_foreign(remote.files()):
        raise MlxqError(
            f"{repo} holds a model that mlxq did not write. Pass {argument('force', True)} to replace it, "
            f"or publish under another name with {command('publish')}."
        )


def _contents(folder: Path, report: Report, card: str) -> dict[str, Path | bytes]:
    """What mlxq wrote, licences, and what the card links to. Anything else in the folder may be private."""
    linked = {unquote(name) for name in re.findall(r"""(?:\]\(|src=["'])(?:\./)?([^)"'\s]+)""", card)}
    own = {"config.json", RECIPE, *_SETTINGS, *side_files(folder)}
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


def _refuse_token(files: dict[str, Path | bytes]) -> None:
    token = hub.get_token() or ""
    if len(token) < 20:  # a placeholder, which any text may hold by chance
        return
    for name, content in files.items():
        if _WEIGHTS.fullmatch(name):
            continue
        if token.encode() in (content if isinstance(content, bytes) else content.read_bytes()):
            raise MlxqError(f"{name} holds your Hub token. Take it out before you publish.")


def _is_stale(name: str) -> bool:
    """Whether a loader would read this file of an earlier model along with the new one."""
    tokenizer = has_known_name(name) and not is_licence(name)
    return (
        bool(_WEIGHTS.fullmatch(name)) or name in (EVALUATION, FAMILY, FAMILY_PLOT, *_SETTINGS) or tokenizer
    )


@long_run()
def publish(
    folder: str | os.PathLike[str],
    repo: str,
    *,
    private: bool = False,
    public: bool = False,
    dry_run: bool = False,
    trust_remote_code: bool = False,
    progress: Progress = silent,
) -> Publication:
    """Verify a folder that `quantize` wrote, and make `repo` hold it in one commit.

    The folder does not change. With `dry_run` the Hub does not either, and the result says what would.
    A model whose source is private or gated goes to a private repo, unless `public`. It keeps the gate.

        print(mlxq.publish("mlx_model", "me/SmolLM2-135M-Instruct-4bit", private=True).url)
    """
    folder, remote = Path(folder).expanduser(), Remote(repo)
    report = read_report(folder)
    if private and public:
        raise MlxqError(f"Give {argument('private', True)} or {argument('public', True)}, not both.")
    for source_repo in (report["source"]["repo"], *base_models(folder)):
        _refuse_source(repo, source_repo)
    if dry_run and not hub.get_token():
        notice("There is no Hub token. The upload itself needs one: run `hf auth login`.")
    else:
        remote.check_access()
    hidden, gate = _access(report["source"])
    if restricted := bool(hidden or gate) and not (public or private):
        notice(
            f"The source is private or gated, so {repo} is private. {argument('public', True)} changes that."
        )
    if private or restricted:
        _refuse_public(remote, private)
    present = remote.files()
    with scratch_folder() as cache:
        published = remote.download(CARD, cache) if {CARD, REPORT} <= set(present) else None
        card = card_text(folder, repo=repo, published=published)
    remote.check_card(card)
    if findings := verify(folder, trust_remote_code=trust_remote_code, progress=progress).findings:
        more = f" (and {len(findings) - 1} more: see {command('verify')})" if len(findings) > 1 else ""
        raise MlxqError(
            f"{folder.resolve().name} is damaged, so it is not published: {findings[0].rstrip('.')}{more}. "
            "Quantize it again."
        )

    files = _contents(folder, report, card)
    _refuse_token(files)
    stale = sorted(name for name in present if name not in files and _is_stale(name))
    if _is_foreign(present):
        notice(
            f"{repo} holds a model that mlxq did not write. Once replaced, it is only in the repo's history."
        )
    if not dry_run:
        remote.create(private or restricted)
        if gate:
            remote.set_gate(gate, required=not (private or restricted))
        message = f"Upload at {report['bits_per_weight']:.2f} bits a weight with mlxq {__version__}"
        remote.commit(files, stale, message, progress)
    sizes = {name: len(c) if isinstance(c, bytes) else c.stat().st_size for name, c in files.items()}
    return Publication(remote.url, sizes, stale)
