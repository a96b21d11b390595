"""`executor="ray"`, from the caller's side.

Ray's driver runs in a child process. It sets signal handlers, and exits when it loses its cluster, and neither may
happen to a kernel.
"""

from __future__ import annotations

import importlib.util
import os
import pickle
import secrets
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nbkit.core import checks, interrupts
from nbkit.core.config import GenerationConfig, ModelConfig
from nbkit.core.errors import EngineError, InputError, NbkitError
from nbkit.decoding.context import Context
from nbkit.engines import registry
from nbkit.models.mapping.answering import Record, Tasks, Tick
from nbkit.models.mapping.keys import model_digest
from nbkit.models.mapping.run import MapRun
from nbkit.models.mapping.shipping import Shipment, shipment_of
from nbkit.processes.child import Child, ChildError, search_path

_NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DATA_USAGE_DISABLED": "1"}
# Without this, Ray finds its own address by opening a socket towards a public DNS server, and listens there.
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# Ray's API server asks the metadata services of three clouds where it is, even with usage statistics off, unless
# there is a cluster configuration in its home folder.
_CLUSTER_FILE, _CLUSTER_CONFIG = "ray_bootstrap_config.yaml", "provider:\n  type: local\n"
_HOMES = ("HOME", "USERPROFILE")
_GPUS = ("cuda", "gpu", "mps", "xpu", "dml", "webgpu", "nvtensorrtrtx")  # as the engines name them


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What the driver and its workers need. With no `address`, the driver starts a cluster."""

    source: str
    config: ModelConfig
    context: Context
    shipment: Shipment | None
    """The files to send to the nodes. Without any, each worker finds the model for itself."""
    digest: str
    generation: GenerationConfig
    samples: int | None
    on_gpu: bool
    """Whether the model uses a GPU where there is one."""
    workers: int | None
    address: str | None
    runtime_env: dict[str, Any]


class RayExecutor:
    """Answers the rows of a `map` on Ray. The constructor checks the arguments, and only `run` starts anything."""

    def __init__(self, run: MapRun, workers: int | None, address: str | None) -> None:
        client, config, info, self._stage = run.client, run.config, run.client.info, run.progress.enter
        if importlib.util.find_spec("ray") is None or importlib.util.find_spec("pyarrow") is None:
            raise NbkitError("executor='ray' needs Ray Data. Run: %pip install 'ray[data]'")
        if (origin := client.origin) is None or origin.source is None:
            raise InputError("Ray's workers cannot load a model that is only in memory. Save it, and load the folder.")
        if origin.changed():
            raise InputError(f"The files of {info.name} have changed since it was loaded. Load it again.")
        if config.accept is not None:
            raise InputError("accept cannot be sent to Ray's workers. Use choices, regex or grammar instead.")
        workers = None if workers is None else checks.whole("workers", workers, 1, 10_000)
        address, runtime_env = _cluster(address)
        config = replace(config, schema=config.schema and dict(config.schema))  # its class stays here, and parses
        kind, spec = (info.device or "").partition(":")[0], registry.find(info.backend)
        on_gpu = kind in _GPUS or bool(not kind and spec and "url" in spec.sources)  # a server that nbkit starts
        device = origin.config.device
        if on_gpu:  # Ray numbers each worker's devices from 0
            device = "cuda" if kind == "cuda" else device and device.partition(":")[0]
            if others := (info.device or "").count(","):
                device = f"{kind}:{','.join(map(str, range(others + 1)))}"
        revision = origin.config.revision if origin.on_disk else info.revision or origin.config.revision
        shipment = shipment_of(client) if address else None
        self._plan = Plan(
            source=origin.source,
            config=replace(origin.config, backend=info.backend, revision=revision, device=device),
            context=client.context,
            shipment=shipment,
            digest=model_digest(client, files=shipment is None),
            generation=config,
            samples=run.samples,
            on_gpu=on_gpu,
            workers=workers,
            address=address,
            runtime_env=runtime_env,
        )

    def run(self, tasks: Tasks, record: Record, tick: Tick) -> None:
        # Ray keeps sockets in this folder, and a socket's path must be short.
        too_long = sys.platform == "darwin" or (os.name == "posix" and len(tempfile.gettempdir()) > 20)
        parent = "/tmp" if too_long else None
        with tempfile.TemporaryDirectory(prefix="nbkit-", dir=parent, ignore_cleanup_errors=True) as folder:
            self._stage("reading the rows")
            count = 0
            with Path(folder, "rows").open("wb") as file:
                for task in tasks:
                    pickle.dump(task, file)
                    count += 1
            if count:
                self._stage("starting Ray" if self._plan.address is None else "connecting to Ray")
                self._drive(Path(folder), count, record, tick)

    def _drive(self, folder: Path, count: int, record: Record, tick: Tick) -> None:
        address = self._plan.address
        if address is None:
            env = {**local_environment(folder), "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        else:
            env = {**_NO_REPORTS, **(_LOOPBACK if address.startswith(("127.", "localhost:")) else {})}
        env["PYTHONPATH"] = os.pathsep.join(search_path())  # for the processes that Ray starts
        cause = "it left rows unanswered"
        try:
            with Child("nbkit.models.ray_driver", "drive", self._plan, folder, count, env=env) as driver:
                for message in driver.messages(tick):
                    if isinstance(message, str):
                        self._stage(message)
                        continue
                    with interrupts.held():
                        for position, row in message:
                            record(position, row)
                    count -= len(message)
                    self._stage("")
                    tick()
        except ChildError as error:
            cause = error.cause()
        if count > 0:
            raise EngineError(f"Ray's driver ended early ({cause}). Check the cluster, and run it again.")


def local_environment(home: Path) -> dict[str, str]:
    """The variables under which a cluster stays on 127.0.0.1, with `home` as its home folder."""
    (home / _CLUSTER_FILE).write_text(_CLUSTER_CONFIG)
    return {**_NO_REPORTS, **_LOOPBACK, **dict.fromkeys(_HOMES, str(home))}


def _cluster(address: str | None) -> tuple[str | None, dict[str, Any]]:
    """The address and runtime environment: of the cluster that is named, or that this process has joined, or none."""
    ray, runtime_env = sys.modules.get("ray"), {}
    if address is None and ray and ray.is_initialized():
        context = ray.get_runtime_context()
        address, runtime_env = context.gcs_address, dict(context.runtime_env)
    address = os.environ.get("RAY_ADDRESS") if address is None else checks.text("address", address)
    if address and "://" in address:
        raise InputError("Ray Data does not run through Ray Client. Run on a node of the cluster, with address='auto'.")
    if address and address != "local":
        return address, runtime_env
    return None, {"env_vars": dict.fromkeys(_HOMES, str(Path.home()))}  # where the workers' model caches are
