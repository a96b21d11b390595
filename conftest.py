"""What the tests and the notebooks share: their settings, and the cores."""

import os
import signal

from tests.support import conversions

pytest_plugins = ["tests.support.nbval_updates"]

# Engines spin while they wait, so two that share cores are many times slower than two that split them.
# This must come before torch is imported, which is when it counts the cores.
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    cores, workers = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) :: workers] or cores)


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it as ignored
    os.environ["NBKIT_CACHE_DIR"] = str(conversions.folder())
    os.environ["NBKIT_DEFAULT_MODEL"] = "HuggingFaceTB/SmolLM2-135M-Instruct"
    if not hasattr(config, "workerinput"):
        conversions.prune()
