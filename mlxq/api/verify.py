"""The audit of a folder."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mlxq.arguments import PathLike
from mlxq.errors import MlxqError
from mlxq.evaluation.checks import (
    checksum_findings,
    config_findings,
    headers_in,
    index_findings,
    loading_findings,
    source_findings,
    tensors_in,
    tokenizer_findings,
    tower_findings,
    value_findings,
)
from mlxq.evaluation.readback import container_findings, is_container
from mlxq.output.report import RECIPE, REPORT, read_report
from mlxq.pipeline.guards import long_run
from mlxq.progress import Progress, notice, silent
from mlxq.source.checkpoint import Source
from mlxq.source.tensors import (
    INDEX,
    MTP_FILES,
    TOWERS_FILE,
)
from mlxq.upstream import vlm
from mlxq.walk.budget import Budget, parse_memory
from mlxq.walk.estimate import require_block_room
from mlxq.wording import command


@dataclass(frozen=True, repr=False)
class Verification:
    findings: list[str]
    """Empty for a sound folder."""
    checks: list[str]
    """The checks that found nothing."""

    def __repr__(self) -> str:
        first = f", first: {self.findings[0]}" if self.findings else ""
        return f"<Verification: {len(self.checks)} checks passed, {len(self.findings)} findings{first}>"


@long_run()
def verify(
    folder: PathLike = "mlx_model",
    source: PathLike | None = None,
    *,
    max_memory: int | str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    progress: Progress = silent,
) -> Verification:
    """Audit a folder. With `source`, also prove each lossless claim and account for each source tensor.

    assert not mlxq.verify("mlx_model").findings
    """
    folder = Path(folder).expanduser()
    if not folder.is_dir():
        raise MlxqError(f"There is no folder {folder}. Give one that {command('quantize')} wrote.")
    result, report = Verification([], []), None
    budget = Budget(limit) if (limit := parse_memory(max_memory)) else Budget.default()

    def check(name: str, findings: Iterator[str]) -> bool:
        before = len(result.findings)
        try:
            with budget.enforced():
                result.findings.extend(findings)
        except MlxqError as error:
            result.findings.append(str(error))
        if sound := len(result.findings) == before:
            result.checks.append(name)
        return sound

    if (folder / REPORT).exists() or (folder / RECIPE).exists():
        try:
            report = read_report(folder)
            check("checksums", checksum_findings(folder, report))
        except MlxqError as error:
            result.findings.append(str(error))
    else:
        notice(f"{folder} has no {REPORT}, so there are no checksums or lossless claims to check.")
    # Each of these reads what the one before has shown to be readable.
    foreign = is_container(folder)
    config = (
        container_findings(folder, report, trust_remote_code) if foreign else config_findings(folder, report)
    )
    # Other tools write no index for a single shard.
    indexed = not foreign or report or (folder / INDEX).exists()
    if not ((not indexed or check("index", index_findings(folder))) and check("config", config)):
        return result
    if limit:
        require_block_room(folder.name, {name: a.nbytes for name, a in tensors_in(folder, ()).items()}, limit)
    check("finite values", value_findings(folder, trust_remote_code))
    check("tokenizer", tokenizer_findings(folder, trust_remote_code))
    check("reload and forward pass", loading_findings(folder, trust_remote_code, progress, budget))
    if (folder / TOWERS_FILE).exists():
        if not vlm.installed():
            notice(f"The towers are not loaded, since that needs mlx-vlm: {vlm.INSTALL}")
        elif report is None or "mlx-vlm" in report["versions"]:
            check("reload with towers", tower_findings(folder, trust_remote_code))
        elif finding := next(tower_findings(folder, trust_remote_code), None):
            notice(f"{REPORT} does not claim that the towers load, and {finding}")
        else:
            result.checks.append("reload with towers")
    if source is not None:
        if report and report["source"].get("repo") == str(source) and not Path(source).is_dir():
            revision = revision or report["source"]["revision"]
        has_parts = report.get("parts") if report else headers_in(folder, TOWERS_FILE, *MTP_FILES)
        original = Source(source, revision, trust_remote_code, text_only=not has_parts)
        check("lossless claims and source tensors", source_findings(folder, original, report, progress))
    return result
