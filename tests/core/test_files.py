"""Reading a text file, and writing over an older file."""

import codecs
import os
import stat
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from nbkit import NbkitError
from nbkit.core.files import read_text, write_text

TEXT = "Ça va?\n東京 🙂\n"
NOBODY = 65_534


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [(b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (codecs.BOM_LE, "utf-16-le"), (codecs.BOM_BE, "utf-16-be")],
)
def test_a_text_reads_the_same_however_it_was_saved(mark, encoding, ending, tmp_path):
    (tmp_path / "a").write_bytes(mark + TEXT.replace("\n", ending).encode(encoding))
    assert read_text(tmp_path / "a", "text") == TEXT


@pytest.mark.parametrize(
    ("text", "encoding"), [("café", "cp1252"), ("cafe", "utf-16-le"), ("cafe", "utf-16-be"), ("cafe", "utf-32")]
)
def test_another_encoding_is_refused_not_misread(text, encoding, tmp_path):
    (tmp_path / "a").write_bytes(text.encode(encoding))
    with pytest.raises(NbkitError, match="Save it as UTF-8"):
        read_text(tmp_path / "a", "text")


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o755], ids=oct)
def test_a_file_keeps_its_mode_and_its_draft_never_has_a_wider_one(mode, tmp_path, monkeypatch):
    (path := tmp_path / "a.json").write_text("old")
    path.chmod(mode)
    seen, real = [], os.open

    def watched(*arguments, **options):
        seen.append(stat.S_IMODE(os.fstat(descriptor := real(*arguments, **options)).st_mode))
        return descriptor

    monkeypatch.setattr(os, "open", watched)
    write_text(path, "new")
    assert (path.read_text(), mode_of(path), os.listdir(tmp_path)) == ("new", mode, ["a.json"])  # noqa: PTH208
    assert [each & ~mode for each in seen] == [0, 0]


def test_a_new_file_gets_the_usual_mode(tmp_path):
    (tmp_path / "usual").touch()
    write_text(tmp_path / "deep" / "new", "new")
    assert mode_of(tmp_path / "deep" / "new") == mode_of(tmp_path / "usual")


def test_a_link_stays_and_its_file_is_written(tmp_path):
    (real := tmp_path / "real").touch(0o600)
    (link := tmp_path / "link").symlink_to("real")
    write_text(link, "new")
    assert (link.is_symlink(), real.read_text(), mode_of(real)) == (True, "new", 0o600)


def test_what_is_no_plain_file_is_left_as_it_is(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("pipe")
    (tmp_path / "loop").symlink_to("loop")
    for name, cause in (("pipe", "a pipe"), ("link", "a pipe"), (".", "a folder"), ("loop", "links"), ("\0", "null")):
        with pytest.raises(NbkitError, match=cause):
            write_text(tmp_path / name, "new")
    assert (tmp_path / "link").is_fifo()


@contextmanager
def as_a_plain_user():
    """Root may write to any file."""
    user = os.geteuid()
    os.seteuid(user or NOBODY)
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)
    finally:
        os.seteuid(user)


def test_a_read_only_file_is_left_as_it_is():
    with as_a_plain_user() as folder:
        (path := folder / "a").write_text("old")
        path.chmod(0o444)
        with pytest.raises(NbkitError, match="Permission denied"):
            write_text(path, "new")
        assert path.read_text() == "old"


def test_a_file_keeps_its_owner_and_group(tmp_path):
    (path := tmp_path / "a").touch(0o640)
    owners = (os.geteuid(), max([os.getegid(), *os.getgroups()])) if os.geteuid() else (NOBODY, NOBODY)
    os.chown(path, *owners)
    write_text(path, "new")
    assert (path.stat().st_uid, path.stat().st_gid, mode_of(path)) == (*owners, 0o640)
