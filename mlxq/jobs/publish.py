"""Upload a verified folder to the Hub."""

import os
import re
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import huggingface_hub as hub

from mlxq.checkpoint.location import is_side_file
from mlxq.checkpoint.remote import Remote
from mlxq.checkpoint.report import RECIPE, REPORT, Report, read_report
from mlxq.errors import MlxqError
from mlxq.jobs.longrun import long_run
from mlxq.jobs.verify import verify
from mlxq.presentation.card import CARD, EVALUATION, FAMILY, base_models, card_image, card_text
from mlxq.presentation.quality import FAMILY_PLOT
from mlxq.presentation.sections import IMAGE
from mlxq.progress import Progress, notice, silent
from mlxq.version import __version__
from mlxq.wording import argument, command

_LICENCE = re.compile(r"[^/]*licen[cs]e[^/]*|(notice|copying|use_policy)[^/]*", re.IGNORECASE)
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


def _refuse_public(remote: Remote) -> None:
    if remote.is_public():
        raise MlxqError(
            f"{remote.repo} exists and is public. Make it private in its settings, "
            f"or leave out {argument('private', True)}."
        )


def _is_foreign(files: Collection[str]) -> bool:
    """Whether a repo with these files holds a model that mlxq did not write."""
    return REPORT not in files and any(map(_WEIGHTS.fullmatch, files))


def check_destination(
    repo: str, source_repo: str | None, *, private: bool = False, may_replace: bool = True
) -> None:
    """Stop, before any slow work, if a model from `source_repo` could not be published to `repo`."""
    remote = Remote(repo)
    _refuse_source(repo, source_repo)
    remote.check_access()
    if private:
        _refuse_public(remote)
    if not may_replace and _is_foreign(remote.files()):
        raise MlxqError(
            f"{repo} holds a model that mlxq did not write. Pass {argument('force', True)} to replace it, "
            f"or publish under another name with {command('publish')}."
        )


def _contents(folder: Path, report: Report, card: str) -> dict[str, Path | bytes]:
    """What mlxq wrote, licences, and what the card links to. Anything else in the folder may be private."""
    linked = {unquote(name) for name in re.findall(r"""(?:\]\(|src=["'])(?:\./)?([^)"'\s]+)""", card)}
    wanted = {*report["files"], REPORT, RECIPE, EVALUATION, FAMILY, CARD, IMAGE, *linked}
    found = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    visible = {name: path for name, path in found.items() if not re.search(r"(^|/)(\.|__pycache__)", name)}
    files: dict[str, Path | bytes] = {
        n: p for n, p in visible.items() if n in wanted or _LICENCE.fullmatch(n)
    }
    if others := sorted(set(visible) - set(files)):
        more = f" and {len(others) - 5} more" if len(others) > 5 else ""
        notice(
            f"Leaving out {', '.join(others[:5])}{more}: not part of the model, and not linked from its card."
        )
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
    tokenizer = is_side_file(name) and not name.endswith(".py") and not _LICENCE.fullmatch(name)
    return (
        bool(_WEIGHTS.fullmatch(name)) or name in (EVALUATION, FAMILY, FAMILY_PLOT, *_SETTINGS) or tokenizer
    )


@long_run()
def publish(
    folder: str | os.PathLike[str],
    repo: str,
    *,
    private: bool = False,
    dry_run: bool = False,
    trust_remote_code: bool = False,
    progress: Progress = silent,
) -> Publication:
    """Verify a folder that `quantize` wrote, and make `repo` hold it in one commit.

    The folder does not change. With `dry_run` the Hub does not either, and the result says what would.

        print(mlxq.publish("mlx_model", "me/SmolLM2-135M-Instruct-4bit", private=True).url)
    """
    folder, remote = Path(folder).expanduser(), Remote(repo)
    report = read_report(folder)
    for source_repo in (report["source"]["repo"], *base_models(folder)):
        _refuse_source(repo, source_repo)
    if dry_run and not hub.get_token():
        notice("There is no Hub token. The upload itself needs one: run `hf auth login`.")
    else:
        remote.check_access()
    if private:
        _refuse_public(remote)
    present = remote.files()
    with tempfile.TemporaryDirectory() as cache:
        published = remote.download(CARD, Path(cache)) if {CARD, REPORT} <= set(present) else None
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
        remote.create(private)
        message = f"Upload at {report['bits_per_weight']:.2f} bits a weight with mlxq {__version__}"
        remote.commit(files, stale, message, progress)
    sizes = {name: len(c) if isinstance(c, bytes) else c.stat().st_size for name, c in files.items()}
    return Publication(remote.url, sizes, stale)
