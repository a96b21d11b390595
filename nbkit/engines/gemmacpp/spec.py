"""gemma.cpp, which runs in a child process."""

from __future__ import annotations

from nbkit.engines.gemmacpp import backend
from nbkit.engines.spec import EngineSpec, Opener

SPEC = EngineSpec(
    name="gemma_cpp",
    options={"n_threads", "engine_args", "revision"},
    ready_made=(".sbs",),
    files_beside=lambda file: sorted(file.parent.glob("*.spm")),
    capabilities=backend.GemmaCpp.capabilities,
    untried="run only with random weights",
    check_installed=backend.status,
    generate=Opener(backend.GemmaCpp),
)
