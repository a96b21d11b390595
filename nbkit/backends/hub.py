"""Files from the Hugging Face hub. What is already cached is used without asking the network."""

from __future__ import annotations

import errno
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nbkit.backends.weights import is_complete
from nbkit.core import progress
from nbkit.core.errors import LoadError

_LISTING_TIMEOUT_S = 30


def cached_repos() -> list[str]:
    from huggingface_hub import constants

    folders = Path(constants.HF_HUB_CACHE).glob("models--*")
    return sorted(folder.name.removeprefix("models--").replace("--", "/") for folder in folders)


class HubRepo:
    def __init__(self, repo_id: str, revision: str | None) -> None:
        self.repo_id = repo_id
        self._revision = revision or "main"
        self._files: list[str] | None = None

    @property
    def commit(self) -> str | None:
        snapshot = self._snapshot()
        return snapshot.name if snapshot else None

    def cached_files(self) -> list[str]:
        snapshot = self._snapshot()
        paths = snapshot.rglob("*") if snapshot else ()
        return sorted(path.relative_to(snapshot or "").as_posix() for path in paths if path.is_file())

    def complete_snapshot(self, with_code: bool) -> Path | None:
        snapshot = self._snapshot()
        return snapshot if snapshot and is_complete(snapshot, with_code) else None

    def files(self) -> list[str]:
        if self._files is None:
            from huggingface_hub import HfApi

            with self._explaining():
                info = HfApi().model_info(self.repo_id, revision=self._revision, timeout=_LISTING_TIMEOUT_S)
            self._files = sorted(file.rfilename for file in info.siblings or [])
        return self._files

    def fetch(self, names: list[str]) -> Path:
        """The snapshot folder, once it holds these files."""
        from huggingface_hub import hf_hub_download

        if not set(names) <= set(self.cached_files()):
            progress.report(progress.Progress(f"Downloading {self.repo_id}"))
            for name in names:
                with self._explaining():
                    bar = _reporting_bar(f"Downloading {name} of {self.repo_id}")
                    hf_hub_download(self.repo_id, name, revision=self._revision, tqdm_class=bar)
        snapshot = self._snapshot()
        if snapshot is None:
            raise LoadError(f"{self.repo_id} was downloaded, but is not in the hub's cache. Check HF_HOME.")
        return snapshot

    def _snapshot(self) -> Path | None:
        from huggingface_hub import constants

        root = Path(constants.HF_HUB_CACHE) / f"models--{self.repo_id.replace('/', '--')}"
        ref = root / "refs" / self._revision
        snapshot = root / "snapshots" / (ref.read_text().strip() if ref.is_file() else self._revision)
        return snapshot if snapshot.is_dir() else None

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        from huggingface_hub import errors

        sign_in = "sign in with `hf auth login` or set HF_TOKEN"
        try:
            yield
        except errors.GatedRepoError:
            raise LoadError(
                f"{self.repo_id} is gated. Accept its terms at https://huggingface.co/{self.repo_id}, then {sign_in}."
            ) from None
        except errors.RevisionNotFoundError:
            raise LoadError(f"{self.repo_id} has no revision {self._revision}. Check the spelling.") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise LoadError(
                f"{self.repo_id} was not found on the hub or on disk. Check the spelling; if it is private, {sign_in}."
            ) from None
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            cure = (
                f"Check the name; if it is private or gated, {sign_in}"
                if status in (401, 403, 404)
                else "Try again later"
            )
            raise LoadError(f"The hub refused {self.repo_id} (HTTP {status}). {cure}.") from None
        except Exception as error:
            if isinstance(error, OSError) and (error.filename or error.errno == errno.ENOSPC):
                raise LoadError(f"Cannot store {self.repo_id}: {error}. Free some space, or set HF_HOME.") from None
            raise LoadError(
                f"{self.repo_id} is not in the cache, and the hub cannot be reached ({type(error).__name__}). "
                "Check the network and HF_HUB_OFFLINE, or name a folder on disk."
            ) from error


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
