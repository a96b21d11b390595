"""What the tests and the notebooks share: their settings, and the cores."""

import os

from tests.support import conversions

pytest_plugins = ["tests.support.nbval_updates"]


def pytest_configure(config):
    os.environ["NBKIT_CACHE_DIR"] = str(conversions.folder())
    os.environ["NBKIT_DEFAULT_MODEL"] = "HuggingFaceTB/SmolLM2-135M-Instruct"
    if not hasattr(config, "workerinput"):
        conversions.prune()
    elif hasattr(os, "sched_setaffinity"):
        # Engines spin while they wait, so two that share cores are many times slower than two that split them.
        cores, worker = sorted(os.sched_getaffinity(0)), int(config.workerinput["workerid"].removeprefix("gw"))
        os.sched_setaffinity(0, cores[worker :: config.workerinput["workercount"]] or cores)
