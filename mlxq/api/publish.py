"""Upload a verified folder to the Hub."""

import os
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub

from mlxq.api.verify import verify
from mlxq.disk import scratch_folder
from mlxq.errors import MlxqError
from mlxq.output.card.file import base_models, card_text
from mlxq.output.publishing import (
    files_to_upload,
    holds_foreign_model,
    is_stale,
    refuse_public,
    refuse_source,
    refuse_token,
    source_access,
)
from mlxq.output.remote import Remote
from mlxq.output.report import REPORT, read_report
from mlxq.pipeline.guards import long_run
from mlxq.progress import Progress, notice, silent
from mlxq.source.terms import CARD
from mlxq.version import __version__
from mlxq.wording import argument, command


@dataclass(frozen=True)
class Publication:
    url: str
    added: dict[str, int]
    """The bytes of each file that is put into the repo, new or not."""
    removed: list[str]

    def __repr__(self) -> str:
        return f"<Publication {self.url}: {len(self.added)} files added, {len(self.removed)} removed>"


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
        refuse_source(repo, source_repo)
    if dry_run and not hub.get_token():
        notice("There is no Hub token. The upload itself needs one: run `hf auth login`.")
    else:
        remote.check_access()
    hidden, gate = source_access(report["source"])
    if restricted := bool(hidden or gate) and not (public or private):
        notice(
            f"The source is private or gated, so {repo} is private. {argument('public', True)} changes that."
        )
    if private or restricted:
        refuse_public(remote, private)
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

    files = files_to_upload(folder, report, card)
    refuse_token(files)
    stale = sorted(name for name in present if name not in files and is_stale(name))
    if holds_foreign_model(present):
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
