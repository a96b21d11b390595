"""Finished rows on disk: a header line, then a line of JSON a row. The file is only ever added to."""

from __future__ import annotations

import io
import json
import math
import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from nbkit.core import checks
from nbkit.core.errors import InputError
from nbkit.core.files import user_path
from nbkit.models.mapping.keys import Setup
from nbkit.results.checkpoint_frame import FORMAT, VERSION
from nbkit.results.rows import Draws, Row
from nbkit.results.storage import check_version

_HEADER = json.dumps({"format": FORMAT, "version": VERSION}).encode() + b"\n"
_LONGEST_HEADER = 4096
_SYNC_S = 1.0


class Checkpoint:
    """An open file's rows, by key, and the setups they were made under. `damaged` counts the unreadable lines."""

    def __init__(self, file: io.FileIO, name: str) -> None:
        self.rows: dict[str, Row | Draws] = {}
        self.times_s: dict[str, float] = {}
        self.setups: list[Setup] = []
        self.setups_by_run: defaultdict[str | None, list[Setup]] = defaultdict(list)
        self.rows_by_run: Counter[str | None] = Counter()
        self.seen: Counter[str] = Counter()
        """How often each prompt has been asked for since the file was opened, by any run of an experiment."""
        self.begins_without_setup = False
        """As a file of the first release does."""
        self.damaged = 0
        self._file, self._name = file, name
        self._synced = time.monotonic()
        self._torn = False
        with Path(file.name).open("rb") as lines:
            if _HEADER.startswith(header := lines.readline(_LONGEST_HEADER)) and header != _HEADER:
                file.truncate(0)  # new, or killed before its first line was whole
                self._write(_HEADER)
                return
            self._check(header)
            self._read(lines, header)

    def add(
        self, key: str, position: int, row: Row | Draws, time_s: float, run: str | None, setup: Setup | None
    ) -> None:
        """When this returns, the row outlives the process."""
        place = {"key": key, **({} if run is None else {"run": run}), "row": position}
        data = {**place, **row.to_json(), "time_s": round(time_s, 6)}
        if setup:
            data |= setup.to_json()
            self._note(setup, run)
        with _file_errors(self._name):
            self._write(json.dumps(data, allow_nan=False).encode() + b"\n")
            if time.monotonic() - self._synced >= _SYNC_S:
                self.sync()

    def sync(self) -> None:
        os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    def _note(self, setup: Setup, run: str | None) -> None:
        for known in (self.setups, self.setups_by_run[run]):
            if setup not in known:
                known.append(setup)

    def _write(self, line: bytes) -> None:
        rest, self._torn = b"\n" + line if self._torn else line, True
        while rest:
            rest = rest[self._file.write(rest) :]
        self._torn = False

    def _check(self, header: bytes) -> None:
        try:
            found = json.loads(header)
        except (ValueError, RecursionError):
            found = None
        if not isinstance(found, dict) or found.get("format") != FORMAT:
            raise InputError(f"{self._name} is not a checkpoint of nbkit's, and was left as it is. Name a new file.")
        check_version(found.get("version"), VERSION, self._name)

    def _read(self, lines: io.BufferedReader, line: bytes) -> None:
        for line in lines:
            try:
                data = json.loads(line)
                key, run = str(data["key"]), data.get("run")
                if "setup" in data:
                    self._note(Setup.from_json(data), run)
                self.rows[key] = (Draws if "samples" in data else Row).from_json(data)
                self.rows_by_run[run] += 1
                if 0 <= data.get("time_s", -1) < math.inf:
                    self.times_s[key] = data["time_s"]
                self.begins_without_setup |= not self.setups
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                if not line.endswith(b"\n"):  # a kill in the middle of a write
                    self._file.truncate(lines.tell() - len(line))
                    return
                self.damaged += bool(line.strip())
        self._torn = not line.endswith(b"\n")


def checked_path(given: object) -> str | os.PathLike[str] | None:
    if given is not None and not isinstance(given, (str, os.PathLike)):
        checks.refuse("checkpoint", "the path of a file", given)
    return given


@contextmanager
def open_checkpoint(given: str | os.PathLike[str]) -> Iterator[Checkpoint]:
    """One run or experiment at a time has the file. The lock goes with the process, however that ends."""
    import filelock  # which is slow to import

    path, name = user_path(given), str(given)
    with ExitStack() as stack:
        with _file_errors(name):
            if path.exists() and not path.is_file():
                raise InputError(f"The checkpoint {name!r} is not a file. Name one, such as rows.jsonl.")
            path = path.resolve()
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(filelock.FileLock(path.with_name(f".{path.name}.lock"), timeout=0))
            except filelock.Timeout:
                raise InputError(f"Another run is using the checkpoint {name}. Wait, or name another file.") from None
            checkpoint = Checkpoint(stack.enter_context(io.FileIO(path, "a")), name)
        try:
            yield checkpoint
        finally:
            with _file_errors(name):
                checkpoint.sync()


@contextmanager
def _file_errors(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write the checkpoint {name}: {error.strerror}. Choose another path.") from None
