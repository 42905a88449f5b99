"""Where a model's files are: a folder, or a Hub repo in the local cache."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import disable_progress_bars, validate_repo_id

from mlxq.errors import MlxqError
from mlxq.progress import notice
from mlxq.source.side_files import has_known_name, named_files
from mlxq.source.tensors import GGUF_REMEDY, INDEX, Entry, choose_shards, merge_headers, read_header
from mlxq.wording import argument

_READ = ("README.md", "*config.json", "*.index.json", "*manifest.json", "mlxq-*.json")
"""The other small files that a job may read. A repo may also hold a trainer's logs, of any size."""

_DOWNLOADS = 8


@dataclass(frozen=True)
class Location:
    """A model whose small files are on disk. A Hub model's weights come with `fetch`."""

    folder: Path
    files: tuple[str, ...]
    repo: str | None = None
    revision: str | None = None
    """The commit, for a Hub model."""
    alone: bool = False
    """One safetensors file, to which the rest of its folder does not belong."""
    base: "Location | None" = None
    """For an adapter laid over its base, where the shards are. `folder` links to them."""
    private: bool | None = False
    """Whether the Hub repo is private. None if the Hub could not be asked."""
    gated: str | None = None
    """How the Hub repo grants access, `auto` or `manual`, if it has a gate."""

    @property
    def name(self) -> str:
        """A name that is safe to write into a file: never a local path."""
        return self.repo or (self.files[0] if self.alone else self.folder.resolve().name)

    def require_model(self) -> None:
        """Stop unless there is a config.json, and name what is there in its place."""
        if "config.json" in self.files:
            return
        where = self.repo or self.folder
        if any(name.lower().endswith(".gguf") for name in self.files):
            raise MlxqError(f"{where} holds GGUF files. {GGUF_REMEDY}")
        inside = [] if self.repo else sorted(path.parent for path in self.folder.glob("*/*config.json"))
        if inside := inside or sorted(self.folder.glob("snapshots/*")):
            raise MlxqError(f"{where} has no config.json. Give a folder inside it, such as {inside[-1]}.")
        raise MlxqError(f"{where} has no config.json. Is this a whole model folder?")

    def fetch(self, names: list[str]) -> None:
        """Download those of the named files that the cache lacks."""
        if self.base:
            self.base.fetch([name for name in names if name in self.base.files])
        elif self.repo:
            _download(self.repo, self.revision, [name for name in names if not (self.folder / name).exists()])

    def entries(self) -> dict[str, tuple[str, Entry]]:
        """The shard and entry of every tensor, from headers alone."""
        if self.base:
            return self.base.entries()
        if self.alone:
            return {name: (self.files[0], entry) for name, entry in self.header(self.files[0]).items()}
        shards, strays = choose_shards(self.folder, self.files)
        if strays:
            notice(f"Ignoring {', '.join(strays)}: not part of the checkpoint of {self.name}.")
        return merge_headers(self.folder, {name: self.header(name) for name in shards})

    def header(self, name: str) -> dict[str, Entry]:
        if self.base and name in self.base.files:
            return self.base.header(name)
        if not self.repo or (self.folder / name).exists():
            return read_header(self.folder / name)
        with _hub_errors(self.repo):
            header = hub.parse_safetensors_file_metadata(self.repo, name, revision=self.revision)
        return {name: Entry(t.dtype, tuple(t.shape)) for name, t in header.tensors.items()}


@contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except hub_errors.GatedRepoError as error:
        raise MlxqError(f"{repo} is gated. Accept its terms on the Hub, then run `hf auth login`.") from error
    except hub_errors.RevisionNotFoundError as error:
        raise MlxqError(f"{repo} has no such revision. Check {argument('revision')}.") from error
    except hub_errors.RepositoryNotFoundError as error:
        raise MlxqError(
            f"{repo} is neither a folder nor a Hub repo that you can read. "
            "Check the name; for a private repo run `hf auth login`."
        ) from error
    except hub_errors.HfHubHTTPError as error:
        status = error.response.status_code
        raise MlxqError(
            f"{repo} is not a folder, and the Hub answered {status} for it. "
            + (
                "Try again later."
                if status >= 429
                else "Check the name, and your access with `hf auth login`."
            )
        ) from error
    except Exception as error:  # the HTTP client's own errors share no base class with the Hub's
        raise MlxqError(
            f"Cannot download {repo}: {str(error).partition(chr(10))[0] or type(error).__name__}. "
            "Check the network and free disk, or give a local folder."
        ) from error


def _download(repo: str, revision: str | None, names: Iterable[str]) -> list[str]:
    """File by file. Where the Hub fails to list a repo, `snapshot_download` may return with files missing."""
    with _hub_errors(repo), ThreadPoolExecutor(_DOWNLOADS) as threads:
        return list(threads.map(lambda name: str(hub.hf_hub_download(repo, name, revision=revision)), names))


def _cached(repo: str, revision: str | None) -> Location | None:
    for name in ("config.json", INDEX, "model.safetensors", "adapter_config.json"):
        if isinstance(path := hub.try_to_load_from_cache(repo, name, revision=revision), str):
            folder = Path(path).parent
            return Location(folder, tuple(sorted(os.listdir(folder))), repo, folder.name, private=None)
    return None


def locate(model: str | os.PathLike[str], revision: str | None = None) -> Location:
    """Find a folder, or download the small files of a Hub model."""
    path = Path(model).expanduser()
    if path.is_dir():
        if revision:
            raise MlxqError(
                f"{model} is a folder, so it has no revision {revision}. Leave {argument('revision')} out."
            )
        return Location(path, tuple(sorted(n for n in os.listdir(path) if not n.startswith("._"))))
    if path.suffix.lower() == ".gguf":
        raise MlxqError(f"{model} is a GGUF file. {GGUF_REMEDY}")
    if path.exists():
        raise MlxqError(f"{model} is a file. Give the folder that holds the model.")
    repo = os.fspath(model)
    try:
        validate_repo_id(repo)
    except hub_errors.HFValidationError as error:
        raise MlxqError(f"There is no folder {model}, and it is not a Hub id such as org/name.") from error
    try:
        with _hub_errors(repo):
            info = hub.model_info(repo, revision=revision)
    except MlxqError as error:
        cause = error.__cause__
        refused = isinstance(cause, hub_errors.HfHubHTTPError) and cause.response.status_code < 429
        if refused or not (cached := _cached(repo, revision)):
            raise
        notice(f"The Hub cannot be reached, so the cached copy of {repo} is used.")
        return cached
    files = tuple(sorted(sibling.rfilename for sibling in info.siblings or ()))
    small = [f for f in files if has_known_name(f) or ("/" not in f and any(fnmatch(f, p) for p in _READ))]
    if not (first := small[:1] or files[:1]):
        raise MlxqError(f"{repo} holds no files. Check the name and {argument('revision')}.")
    with disable_progress_bars():
        # The first file fixes the commit, and leaves the cache a record of it for use offline.
        folder = Path(_download(repo, revision, first)[0]).parents[first[0].count("/")]
        _download(repo, folder.name, small[1:])
        while code := [
            name for name in named_files(folder) if name in files and not (folder / name).exists()
        ]:
            _download(repo, folder.name, code)
    names = tuple(f for f in files if "/" not in f)
    return Location(folder, names, repo, folder.name, private=bool(info.private), gated=info.gated or None)


def locate_tensors(model: str | os.PathLike[str], revision: str | None = None) -> Location:
    """Like `locate`, for a job that needs no config and so takes a lone safetensors file too."""
    path = Path(model).expanduser()
    if path.is_file() and path.suffix == ".safetensors" and not revision:
        return Location(path.parent, (path.name,), alone=True)
    return locate(model, revision)
