"""A model's files on ModelScope, at one commit. Importing this needs the extra `modelscope`."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from http.client import IncompleteRead
from pathlib import Path
from typing import Any
from urllib.parse import quote

from modelscope_hub import HubApi, HubConfig, errors

from assay.errors import AssayError, DownloadError, describe
from assay.progress import warn
from assay.sources import read_optional_json, write_json
from assay.sources.lineage import NotOnHubError

# Else the client asks a cloud's metadata service where it runs, and tells the hub.
os.environ.setdefault("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")

_COMMIT = re.compile("[0-9a-f]{40}")
_INSIDE = re.compile(r"(\w[^/\\]*/)?[^/\\]+")  # at most one folder down, and none up
_LOG_IN = "run `modelscope login` or set MODELSCOPE_API_TOKEN"


class _Anonymous(HubConfig):
    def get_session_id(self) -> str:
        """The client would store an id of this machine, and send it with every request."""
        return "0" * 32


class Snapshot:
    """The client's cache goes by branch names, so this keeps which commit each stood for."""

    def __init__(self, name: str, revision: str | None, cache: Path | None, offline: bool) -> None:
        self._name, self._revision, self._offline = name, revision or "master", offline
        self._config = _Anonymous(cache_dir=cache) if cache else _Anonymous()
        self._config.token = (self._config.token or "").strip()
        self._api = HubApi(self._config)
        root = self._config.cache_dir / "models" / name.replace("/", "--")
        with self._explained():
            listing = self._listing(root / "listings")
        self.folder: Path = root / "snapshots" / listing["commit"]
        self.files: dict[str, dict[str, Any]] = listing["files"]

    def fetch(self, names: Iterable[str]) -> None:
        """A file appears in the folder only once it has been checked."""
        for name in names:
            file = self.files[name]
            with self._explained():
                self._api.download_file(
                    self._name,
                    "model",
                    name,
                    revision=self.folder.name,
                    local_dir=self.folder,
                    expected_sha256=file["sha256"],
                    file_size=file["size"] or None,  # 0 may mean unknown
                )

    def _listing(self, folder: Path) -> dict[str, Any]:
        """The revision's commit and files. The last answer serves while the hub gives none."""
        path = folder / f"{quote(self._revision, safe='')}.json"
        known = read_optional_json(path)
        if known and (self._offline or known["commit"] == self._revision):
            return known
        if self._offline:
            raise DownloadError.offline(self._name)
        try:
            listing = self._ask(patient=not known)
        except (errors.NetworkError, errors.ServerError, errors.RateLimitError):
            if not known:
                raise
            warn(f"ModelScope does not answer. Using {self._name} at {known['commit']}, as cached.")
            return known
        if listing != known:
            folder.mkdir(parents=True, exist_ok=True)
            for file in (path, folder / f"{listing['commit']}.json"):
                write_json(file, listing)
        return listing

    def _ask(self, patient: bool) -> dict[str, Any]:
        with suppress(errors.NotExistError, errors.InvalidParameter):
            if commit := self._commit(patient):
                found = self._api.list_repo_files(
                    self._name, "model", revision=commit, recursive=True
                )
                if files := {
                    file.path: {"size": file.size, "sha256": file.sha256}
                    for file in found
                    if not file.is_dir and _INSIDE.fullmatch(file.path)
                }:
                    return {"commit": commit, "files": files}
        self._api.legacy.get_repo_info(self._name, "model")  # raises if the model is missing
        raise AssayError(
            f"{self._name} has no revision {self._revision!r} on ModelScope. Name a branch, tag "
            "or commit; its usual branch is master."
        )

    def _commit(self, patient: bool) -> str | None:
        if _COMMIT.fullmatch(self._revision):
            return self._revision
        answer = self._api.legacy._request(  # the client has no method for a model's history
            "GET",
            f"models/{self._name}/commits",
            params={"Ref": self._revision, "PageNumber": 1, "PageSize": 1},
            single_attempt=not patient,
        )
        commits = (answer.json().get("Data") or {}).get("Commit")
        return commits[0]["Id"] if commits and _COMMIT.fullmatch(commits[0]["Id"]) else None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        name = self._name
        try:
            yield
        except (errors.AuthenticationError, errors.PermissionDeniedError):
            raise AssayError(
                f"{name} is gated or private on ModelScope, or the token is wrong. "
                f"Ask for access on its page, then {_LOG_IN}."
            ) from None
        except errors.NotExistError:
            raise NotOnHubError(
                f"{name} is neither a folder nor a model on ModelScope. Check the spelling; "
                f"for a private model, {_LOG_IN}."
            ) from None
        except errors.FileIntegrityError as error:
            raise DownloadError(
                f"{name} arrived truncated or damaged ({self._reason(error)}). "
                "Run again; if it recurs, name another revision or MODELSCOPE_ENDPOINT."
            ) from None
        except (errors.HubError, OSError, ValueError) as error:
            cause = _first_cause(error)
            if isinstance(cause, IncompleteRead):
                raise DownloadError.cut_short(name, self._reason(cause)) from None
            raise DownloadError(
                f"{name} could not be downloaded ({self._reason(cause)}). "
                "Check the network and MODELSCOPE_ENDPOINT, then run again."
            ) from None

    def _reason(self, error: BaseException) -> str:
        """Older tokens are bare UUIDs, which `redact` cannot tell from other ids."""
        token, reason = self._config.token, describe(error)
        return (reason.replace(token, "***") if token else reason)[:300]


def _first_cause(error: BaseException) -> BaseException:
    """The client wraps an error several times, partly in Chinese, and after retries in a circle."""
    chain = [error]
    while True:
        last = chain[-1]
        earlier = last.__cause__ if last.__suppress_context__ else last.__context__
        if earlier is None or earlier in chain:
            return last
        chain.append(earlier)
