"""Files from the Hugging Face hub. Once a commit's listing is stored, what is cached is used without the network."""

from __future__ import annotations

import io
import json
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nbkit.core import progress
from nbkit.core.errors import InputError, LoadError, is_disk_full
from nbkit.core.files import write_text

_LISTING_TIMEOUT_S = 30
_CHECK_TIMEOUT_S = 5
_SIGN_IN = "sign in with `hf auth login` or set HF_TOKEN"
_REFUSALS = (401, 403, 404)


def cached_repos() -> list[str]:
    from huggingface_hub import constants

    folders = Path(constants.HF_HUB_CACHE).glob("models--*")
    return sorted(folder.name.removeprefix("models--").replace("--", "/") for folder in folders)


class HubRepo:
    def __init__(self, repo_id: str, revision: str | None) -> None:
        self.repo_id = repo_id
        self._revision = revision or "main"
        self._files: list[str] | None = None
        self._listed_revision: str | None = None
        """The revision that the hub has listed for us, which is the one to download from."""
        self._listed_commit: str | None = None
        self._unreachable = False
        self._refused: set[str] = set()
        """Optional files that are listed but not served, which are not asked for again."""

    @property
    def commit(self) -> str | None:
        snapshot = self.snapshot()
        return snapshot.name if snapshot else None

    def snapshot(self) -> Path | None:
        ref = self._root() / "refs" / self._revision
        commit = ref.read_text().strip() if ref.is_file() else self._revision
        snapshot = self._root() / "snapshots" / commit
        return snapshot if commit and snapshot.is_dir() else None

    def cached_files(self) -> list[str]:
        snapshot = self.snapshot()
        paths = snapshot.rglob("*") if snapshot else ()
        return sorted(path.relative_to(snapshot or "").as_posix() for path in paths if path.is_file())

    def is_absent(self, name: str) -> bool:
        """Whether the hub's cache records that this commit has no such file."""
        return (self._root() / ".no_exist" / str(self.commit) / name).exists()

    def files(self, lacking: Sequence[str] = ()) -> list[str]:
        """All files of the cached commit, or of the newest if none is cached. An error names what is `lacking`."""
        self._files = self._files or self._stored_listing()
        if self._files is None:
            with self._explaining(lacking):
                return self._list(_LISTING_TIMEOUT_S)
        return self._files

    def files_if_known(self) -> list[str] | None:
        """Like `files`, but `None` if the hub does not answer quickly."""
        self._files = self._files or self._stored_listing()
        if self._files is None:
            self._is_reachable()
        return self._files

    def newest_files(self) -> list[str]:
        """The files that the revision has now. What is fetched afterwards comes from there."""
        with self._explaining(()):
            return self.files() if self._listed_revision == self._revision else self._list_at(self._revision)

    def list_as_cached(self) -> None:
        """Record that the commit has only the files that are cached, so that the hub is never asked about it."""
        self._files, self._listed_commit = self.cached_files(), self.commit
        self._store_listing()

    def fetch(self, names: Sequence[str], optional: Sequence[str] = ()) -> Path:
        """The snapshot folder, once it holds these files. `optional` ones are fetched too, if the hub serves them."""
        if missing := self._missing(names):
            progress.report(progress.Progress(f"Downloading {self.repo_id}"))
            if self._listed_revision is None:  # this fails at once without a network, where a download tries for long
                with self._explaining(missing):
                    self._list(_LISTING_TIMEOUT_S)
        try:
            for name in self._missing(optional):
                if name not in self._refused and self._is_reachable():
                    self._download_optional(name, raise_errors=bool(missing))
            while missing := self._missing(names):  # a download may move the revision to a newer commit
                with self._explaining(missing, missing[0]):
                    self._download(missing[0])
                if self._missing(missing[:1]):
                    raise LoadError(f"{missing[0]} was downloaded, but is not in the hub's cache. Check HF_HOME.")
        finally:
            self._store_listing()
        snapshot = self.snapshot()
        assert snapshot is not None
        return snapshot

    def _missing(self, names: Sequence[str]) -> list[str]:
        snapshot = self.snapshot()
        return [name for name in names if snapshot is None or not (snapshot / name).is_file()]

    def _download(self, name: str) -> None:
        from huggingface_hub import hf_hub_download

        bar = _reporting_bar(f"Downloading {name} of {self.repo_id}")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Not enough free disk space")  # if that is so, the error will say it
            hf_hub_download(self.repo_id, name, revision=self._listed_revision, tqdm_class=bar)

    def _download_optional(self, name: str, *, raise_errors: bool) -> None:
        from huggingface_hub.errors import GatedRepoError

        with self._explaining([name], name):
            try:
                self._download(name)
            except Exception as error:
                if _status(error) in (403, 404) and not isinstance(error, GatedRepoError):
                    self._refused.add(name)
                elif raise_errors:
                    raise

    def _is_reachable(self) -> bool:
        if self._listed_revision is None and not self._unreachable:
            try:
                self._list(_CHECK_TIMEOUT_S)
            except Exception:
                self._unreachable = True
        return self._listed_revision is not None

    def _list(self, timeout: float) -> list[str]:
        """At the cached commit, so that filling a gap does not change the model; unless the hub has dropped it."""
        if commit := self.commit:
            try:
                return self._list_at(commit, timeout)
            except Exception as error:
                if _status(error) not in _REFUSALS:
                    raise
        return self._list_at(self._revision, timeout)

    def _list_at(self, revision: str, timeout: float = _LISTING_TIMEOUT_S) -> list[str]:
        from huggingface_hub import HfApi

        info = HfApi().model_info(self.repo_id, revision=revision, timeout=timeout)
        self._files = sorted(file.rfilename for file in info.siblings or [])
        self._listed_revision, self._listed_commit = revision, info.sha
        self._store_listing()
        return self._files

    def _stored_listing(self) -> list[str] | None:
        """nbkit's own listing, or the one that `hf download` leaves."""
        if (commit := self.commit) is None:
            return None
        with suppress(OSError, KeyError, TypeError, ValueError):
            stored = json.loads(self._listing_path().read_bytes())
            self._refused.update(stored["refused"])
            return sorted(map(str, stored["files"]))

        from huggingface_hub import errors, get_cached_repo_tree  # which brings the whole client

        with suppress(errors.CachedRepoTreeNotFoundError, ValueError):
            return sorted(file.path for file in get_cached_repo_tree(self.repo_id, revision=commit))
        return None

    def _store_listing(self) -> None:
        if self._listed_commit and self._listed_commit == self.commit:
            listing = {"version": 1, "files": self._files, "refused": sorted(self._refused)}
            with suppress(InputError):  # a cache may be read-only
                write_text(self._listing_path(), json.dumps(listing))

    def _listing_path(self) -> Path:
        """Beside the snapshot, so that it is copied and deleted with it."""
        return self._root() / ".nbkit" / f"{self.commit}.json"

    def _root(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE) / f"models--{self.repo_id.replace('/', '--')}"

    @contextmanager
    def _explaining(self, lacking: Sequence[str], file: str | None = None) -> Iterator[None]:
        try:
            yield
        except LoadError:
            raise
        except Exception as error:
            raise LoadError(self._explanation(error, lacking, file)) from error

    def _explanation(self, error: Exception, lacking: Sequence[str], file: str | None) -> str:
        from huggingface_hub import constants, errors

        repo, status = self.repo_id, _status(error)
        what = f"{file} of {repo}" if file else repo
        if is_disk_full(error):
            return f"The disk of {constants.HF_HUB_CACHE} is too full for {what}. Free some space, or set HF_HOME."
        if isinstance(error, errors.GatedRepoError):
            return f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then {_SIGN_IN}."
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{repo} has no revision {self._revision}. Check the spelling."
        if not file and isinstance(error, (errors.RepositoryNotFoundError, errors.HFValidationError)):
            return f"{repo} was not found on the hub or on disk. Check the spelling; if it is private, {_SIGN_IN}."
        if file and status == 404:
            return (
                f"The hub has no {what} (HTTP 404), and the model needs it. "
                "If HF_ENDPOINT names a mirror, try another; or try another revision."
            )
        if status is not None:
            asked = "the name" if self._revision == "main" else f"the name and the revision {self._revision}"
            check = "If" if file else f"Check {asked}; if"
            cure = f"{check} it is private or gated, {_SIGN_IN}" if status in _REFUSALS else "Try again later"
            return f"The hub refused {what} (HTTP {status}). {cure}."
        if isinstance(error, OSError) and error.filename:
            return f"Cannot store {what}: {error}. Make that folder writable, or set HF_HOME."
        reason = type(error.__cause__ or error).__name__
        if file:
            return f"The download of {what} broke off ({reason}). Check the network, and load it again."
        state = f"{repo} is not in the cache"
        if cached := self.cached_files():
            holds = f"lacks {_some(lacking)}" if lacking else f"has only {_some(cached)}"
            state = f"The cache {holds} of {repo}"
        cure = "Unset HF_HUB_OFFLINE" if constants.HF_HUB_OFFLINE else "Check the network"
        return f"{state}, and the hub cannot be reached ({reason}). {cure}, or name a folder on disk."


def _status(error: BaseException) -> int | None:
    """The hub's client reports most refused downloads as a cache miss, with the refusal as its cause."""
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return next((response.status_code for response in responses if response is not None), None)


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more files" if len(names) > 8 else "")


def _reporting_bar(label: str) -> Any:
    """A tqdm class that reports to nbkit. The hub's own bars are widgets, which do not survive saving."""
    from tqdm import tqdm

    listen = progress.listener()  # taken now, since some downloads call from threads of their own

    class Bar(tqdm):  # type: ignore[misc]
        monitor_interval = 0

        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*args, **{**options, "file": io.StringIO(), "disable": False})

        def display(self, *_: Any, **__: Any) -> None:
            if listen and self.total:
                listen(progress.Progress(label, self.n, self.total, "bytes"))

    return Bar
