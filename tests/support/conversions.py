"""A conversion cache for the tests, apart from the user's."""

import hashlib
import shutil

from tests.support.kernel import ROOT

_FROM_THE_HUB = ("Smol", "all-MiniLM", "llama-cpp-python")
_HOME = ROOT / ".venv" / "conversions"


def folder():
    """It has another name whenever an engine or a pinned release changes, so no test sees a stale conversion."""
    files = [
        ROOT / "constraints.txt",
        *sorted(ROOT.glob("nbkit/engines/**/*.py")),
        *sorted(ROOT.glob("nbkit/sources/*.py")),
    ]
    return _HOME / hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def prune():
    """Drop older caches, and what was converted from temporary folders. llama.cpp's source is kept."""
    current = folder()
    for tool in sorted(_HOME.glob("*/*/tools/llama-cpp-python-*")):
        kept = current.joinpath(*tool.parts[-3:])
        if not kept.exists():
            kept.parent.mkdir(parents=True, exist_ok=True)
            tool.rename(kept)
    stale = [other for other in _HOME.glob("*") if other != current]
    stale += [entry for entry in current.glob("*/*/*") if not entry.name.startswith(_FROM_THE_HUB)]
    for path in stale:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
