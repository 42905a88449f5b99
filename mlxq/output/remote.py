"""A Hub repo to write to: access, its files, and one commit that outlasts passing failures."""

import json
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.repocard import RepoCard

from mlxq.errors import MlxqError
from mlxq.progress import Progress, notice

RETRY_SECONDS: tuple[float, ...] = (1, 2, 4, 8, 16)

_LOG_IN = "Run `hf auth login` with a write token, or set HF_TOKEN, which comes first."

T = TypeVar("T")


def _http_cause(error: BaseException | None) -> hub_errors.HfHubHTTPError | None:
    if error is None or isinstance(error, hub_errors.HfHubHTTPError):
        return error
    return _http_cause(error.__cause__)


def _status(error: BaseException) -> int | None:
    if cause := _http_cause(error):
        return cause.response.status_code
    # Xet's client raises a ConnectionError whatever the cause, and has the status only in its text.
    return int(found[1]) if (found := re.search(r"HTTP status \w+ error \((\d{3})", str(error))) else None


def _may_pass(error: Exception) -> bool:
    if isinstance(error, json.JSONDecodeError):  # a gateway's error page in place of an answer
        return True
    if isinstance(error, ValueError | hub_errors.OfflineModeIsEnabled) or getattr(error, "filename", None):
        return False
    return (status := _status(error)) is None or status in (408, 429) or status >= 500


def _reason(error: Exception) -> str:
    """Without the URL of a request, which may be signed, and without the token, which a server may echo."""
    if cause := _http_cause(error):
        text = f"the Hub answered {_status(cause)} {cause.server_message or ''}"
    elif isinstance(error, json.JSONDecodeError):
        text = "the Hub's answer was not JSON"
    elif status := _status(error):
        text = f"the Hub's Xet storage answered {status}"
    else:
        root = error.__cause__ if isinstance(error, RuntimeError) and error.__cause__ else error
        text = getattr(root, "strerror", None) or str(root) or type(root).__name__
    if token := hub.get_token():
        text = text.replace(token, "[token]")
    return " ".join(word.partition("?")[0] if "://" in word else word for word in text.split())[:300].rstrip(
        "."
    )


def _remedy(error: Exception) -> str:
    if _status(error) not in (401, 403):
        return "Fix that and run the same command."
    if not (cause := _http_cause(error)):
        return (
            "Check the account's storage quota, and that no proxy blocks Xet; "
            "HF_HUB_DISABLE_XET=1 uploads without it."
        )
    if re.search("storage|quota", cause.server_message or "", re.IGNORECASE):
        return "Free some of the account's storage on the Hub, then run the same command."
    return _LOG_IN


def _attempt(what: str, call: Callable[[], T]) -> T:
    """huggingface_hub retries neither the creation of a repo nor a commit."""
    waits = iter(RETRY_SECONDS)
    while True:
        try:
            return call()
        except Exception as error:  # the HTTP client's and Xet's errors share no base class with the Hub's
            if not _may_pass(error):
                raise MlxqError(f"Cannot {what}: {_reason(error)}. {_remedy(error)}") from error
            if (wait := next(waits, None)) is None:
                raise MlxqError(
                    f"Cannot {what}: {_reason(error)}. Check the network, then run the same command: "
                    "weights that have arrived are not sent again."
                ) from error
            notice(f"Could not {what}: {_reason(error)}. Trying again in {wait:g} s.")
            time.sleep(wait)


def _or_absent(call: Callable[[], T]) -> T | None:
    try:
        return call()
    except hub_errors.HfHubHTTPError as error:
        if isinstance(error, hub_errors.RepositoryNotFoundError) or _status(error) == 404:
            return None
        raise


class Remote:
    """A model repo, which need not exist yet."""

    def __init__(self, repo: str) -> None:
        try:
            hub.utils.validate_repo_id(repo)
            if "/" not in repo:
                raise ValueError(repo)
        except ValueError as error:
            raise MlxqError(
                f"{repo!r} is not a repo name. Give owner/name, in letters, digits, '-', '_' and '.'."
            ) from error
        self.repo, self._api = repo, hub.HfApi()
        self.url = f"{self._api.endpoint}/{repo}"

    def check_access(self) -> None:
        """Stop if the token plainly cannot write to the repo. Nothing is created."""
        if not hub.get_token():
            raise MlxqError(f"Publishing to {self.repo} needs a Hub token, and there is none. {_LOG_IN}")
        # A mirror may have no such route; then the upload itself is the check.
        user: dict[str, Any] | None = _attempt("check the token", lambda: _or_absent(self._api.whoami))
        if not user:
            return
        role = user.get("auth", {}).get("accessToken", {}).get("role")
        if role == "read":
            raise MlxqError(f"The Hub token can only read, so it cannot publish {self.repo}. {_LOG_IN}")
        owners = [str(account.get("name")) for account in (user, *user.get("orgs", ()))]
        if self.repo.partition("/")[0].lower() not in map(str.lower, owners):
            problem = f"{self.repo} is not under the token's accounts ({', '.join(owners)})"
            if role == "write":
                raise MlxqError(f"{problem}. Publish under one of them, or use another token.")
            notice(f"{problem}, so the Hub may refuse it.")  # a fine-grained token need not list them all

    def check_card(self, card: str) -> None:
        """Stop if the Hub would refuse the card's metadata, as it does only at the commit."""
        _attempt("publish the card README.md", lambda: _or_absent(lambda: RepoCard(card).validate("model")))

    def _list(self) -> list[str]:
        return _or_absent(lambda: self._api.list_repo_files(self.repo)) or []

    def files(self) -> list[str]:
        return _attempt(f"list {self.repo}", self._list)

    def is_public(self) -> bool:
        info = _attempt(f"look up {self.repo}", lambda: _or_absent(lambda: self._api.model_info(self.repo)))
        return info is not None and info.private is False

    def access(self) -> tuple[bool, str | None]:
        """Whether the repo is private, as one that cannot be seen is, and how its gate grants access."""
        info = _attempt(f"look up {self.repo}", lambda: _or_absent(lambda: self._api.model_info(self.repo)))
        return (True, None) if info is None else (bool(info.private), info.gated or None)

    def set_gate(self, gate: str, required: bool) -> None:
        """Make users ask for access. A private repo can do without."""
        try:
            _attempt(
                f"gate {self.repo}", lambda: self._api.update_repo_settings(self.repo, gated=cast(Any, gate))
            )
        except MlxqError as error:
            if required:
                raise
            notice(f"{error} Set the gate yourself before you make the repo public.")

    def download(self, name: str, cache: Path) -> Path:
        with hub.utils.disable_progress_bars():
            path = _attempt(
                f"read {name} of {self.repo}",
                lambda: self._api.hf_hub_download(self.repo, name, cache_dir=cache),
            )
        return Path(str(path))

    def create(self, private: bool) -> None:
        # None leaves the choice to an organization whose repos are private by default.
        _attempt(
            f"create {self.repo}",
            lambda: self._api.create_repo(self.repo, private=private or None, exist_ok=True),
        )

    def commit(
        self, files: Mapping[str, Path | bytes], stale: list[str], message: str, progress: Progress
    ) -> None:
        """Send the large files one by one, then change the repo in one step.

        `upload_folder` may make several commits, between which a reader would get a mix of two models.
        The Hub keeps large files by their hash, so a run after an interruption skips those that arrived.
        """
        additions = [hub.CommitOperationAdd(name, content) for name, content in files.items()]
        done, total = 0, sum(addition.upload_info.size for addition in additions)
        for addition in additions:
            progress("Uploading", done, total)
            self._send(addition)
            done += addition.upload_info.size
        progress("Uploading", total, total)

        def commit() -> None:
            # An attempt whose answer was lost may have removed them already.
            present = self._list() if stale else []
            removals = [hub.CommitOperationDelete(name) for name in stale if name in present]
            self._api.create_commit(self.repo, [*removals, *additions], commit_message=message)

        _attempt(f"commit to {self.repo}", commit)

    def _send(self, addition: hub.CommitOperationAdd) -> None:
        def send() -> None:
            try:
                self._api.preupload_lfs_files(self.repo, [addition], free_memory=False)
            except ConnectionError as error:
                # Xet's client drops the Hub's reason for refusing it a token, so ask for one again.
                if _status(error) in (401, 403) and "xet-write-token" in str(error):
                    url = f"{self._api.endpoint}/api/models/{self.repo}/xet-write-token/main"
                    hub.utils.hf_raise_for_status(
                        hub.get_session().get(url, headers=hub.utils.build_hf_headers())
                    )
                raise

        _attempt(f"upload {addition.path_in_repo} to {self.repo}", send)
