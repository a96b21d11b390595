"""Reading users' text files, writing files atomically, and where the cache is."""

from __future__ import annotations

import os
import secrets
import shutil
import stat
from contextlib import suppress
from functools import partial
from pathlib import Path

import platformdirs
import webencodings

from nbkit.core import checks
from nbkit.core.errors import InputError, is_disk_full


def cache_dir() -> Path:
    return Path(os.environ.get("NBKIT_CACHE_DIR") or platformdirs.user_cache_dir("nbkit")).expanduser()


def user_path(path: object) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        checks.refuse("The path", "a string or a Path", path)
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on an unknown user)


def read_bytes(path: str | os.PathLike[str], what: str) -> bytes:
    try:
        return user_path(path).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the {what} file {path}: {error.strerror}. Check the path.") from None


def read_file(path: str | os.PathLike[str], what: str) -> bytes:
    """As `read_bytes`, but a pipe or a device, which may never end, is refused."""
    with suppress(OSError):
        if not stat.S_ISREG(mode := user_path(path).stat().st_mode) and not stat.S_ISDIR(mode):
            raise InputError(f"Cannot read the {what} file {path}: it is a device, a pipe or a socket. Check the path.")
    return read_bytes(path, what)


def read_text(path: str | os.PathLike[str], what: str) -> str:
    """A UTF-8 file, or a UTF-16 one with a byte-order mark, as text with Unix line endings."""
    try:
        text: str = webencodings.decode(read_bytes(path, what), "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        raise _not_text(path, what, f"byte {error.start}") from None
    if "\0" in text:
        raise _not_text(path, what, "it holds zero bytes")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_text(path: str | os.PathLike[str], text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: str | os.PathLike[str], data: bytes) -> None:
    """Write a file atomically, so that a failure leaves an existing file as it was.

    An existing file keeps its permissions, and a symbolic link stays one.
    """
    given = user_path(path)
    try:
        existing, target = _replaceable(given), Path(os.path.realpath(given))
        temp = target.parent / f".nbkit-{secrets.token_hex(6)}.part"
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(temp, "xb", opener=partial(os.open, mode=0o600 if existing else 0o666)) as file:
                if existing:
                    _copy_permissions(target, existing, temp)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            temp.replace(target)
        finally:
            temp.unlink(missing_ok=True)
    except (OSError, ValueError) as error:
        cure = "Free some space, or choose another disk" if is_disk_full(error) else "Choose another path"
        raise InputError(f"Cannot write {path}: {getattr(error, 'strerror', None) or error}. {cure}.") from None


def _not_text(path: object, what: str, reason: str) -> InputError:
    return InputError(
        f"The {what} file {path} is not UTF-8 text, or UTF-16 with a byte-order mark ({reason}). Save it as UTF-8."
    )


def _replaceable(path: Path) -> os.stat_result | None:
    """The status of the existing file, if any. A rename would replace it even if it is a pipe, or read-only."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        raise OSError("it is a folder" if stat.S_ISDIR(status.st_mode) else "it is a device, a pipe or a socket")
    os.close(os.open(path, os.O_WRONLY))
    return status


def _copy_permissions(target: Path, existing: os.stat_result, temp: Path) -> None:
    if hasattr(os, "removexattr"):
        with suppress(OSError):
            os.removexattr(temp, "system.posix_acl_access")  # what the folder gives to new files
    if hasattr(os, "chown"):
        with suppress(OSError):
            os.chown(temp, -1, existing.st_gid)
            os.chown(temp, existing.st_uid, -1)
    with suppress(OSError):  # some file systems have no modes, and otherwise the file stays private
        if temp.stat().st_gid == existing.st_gid:
            shutil.copystat(target, temp)
        else:  # the group changed, so group and others get only the permissions that both had
            shared = existing.st_mode & existing.st_mode >> 3 & 0o007
            temp.chmod(existing.st_mode & 0o700 | shared << 3 | shared)
