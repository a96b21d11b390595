"""What goes on beside an engine's imports leaves the process as it was."""

import gc
import subprocess
import sys
from pathlib import Path

import pytest

import nbkit
from nbkit.engines.starting import importing
from tests.support.reference import SMOL


@pytest.mark.parametrize("collecting", [True, False])
def test_the_collector_rests_and_is_left_as_it_was_after_a_failed_import(collecting):
    during = []

    def fail():
        with importing():
            during.append(gc.isenabled())
            raise ImportError

    gc.enable() if collecting else gc.disable()
    try:
        with pytest.raises(ImportError):
            fail()
        assert (during, gc.isenabled()) == ([False], collecting)
    finally:
        gc.enable()


@pytest.mark.parametrize("frozen", [True, False])
def test_only_what_the_user_froze_stays_frozen(frozen):
    mine = []
    if frozen:
        gc.freeze()
    try:
        with importing():
            imported = [[] for _ in range(200_000)]
        collectable = set(map(id, gc.get_objects()))
        assert (id(mine) in collectable, id(imported) in collectable) == (not frozen, True)
    finally:
        gc.unfreeze()


@pytest.mark.heavy
def test_a_cached_model_starts_on_llama_cpp_without_the_hubs_client_and_asks_for_huge_pages():
    path = nbkit.convert(SMOL, "llama_cpp", "q8_0")
    program = f"""
import re, sys, nbkit
llm = nbkit.load({SMOL!r}, backend="llama_cpp", device="cpu", n_ctx=256)
assert not {{"torch", "huggingface_hub.hf_api"}} & sys.modules.keys()
mappings = re.findall(r"^Size: +(\\d+).*?^VmFlags:(.*?)$", open("/proc/self/smaps").read(), re.M | re.S)
print(1024 * sum(int(size) for size, flags in mappings if "hg" in flags.split()))
"""
    advised = int(subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.PIPE).stdout)
    assert (advised > 0.7 * path.stat().st_size) == Path("/sys/kernel/mm/transparent_hugepage").exists()
