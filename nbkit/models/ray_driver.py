"""`executor="ray"`, from Ray's side: the driver process, and the workers that hold the model."""

from __future__ import annotations

import math
import pickle
import shutil
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray
import ray.data

from nbkit.core import machine
from nbkit.core.errors import EngineError, InputError, LoadError, NbkitError, detached
from nbkit.engines import registry
from nbkit.models import ray_nodes
from nbkit.models.base import client_of
from nbkit.models.loading import load_in_context
from nbkit.models.mapping.answering import answer_rows
from nbkit.models.mapping.cluster import Plan
from nbkit.models.mapping.keys import model_digest
from nbkit.models.mapping.shipping import Delivery
from nbkit.processes.parent import Parent
from nbkit.results.rows import Draws, Row

_BATCH = 16
_LOCAL_WORKERS = 2
_RETRIES = 3
_STORE_BYTES = 256 << 20  # the rest of the rows spill to disk
_WATCH_S = 5


class Worker:
    """Loads the model once, and answers a batch a call. An error is returned, since Ray would wrap a raised one."""

    def __init__(self, plan: Plan, requests: Any) -> None:
        self._config, self._samples = plan.generation, plan.samples
        self._error: NbkitError | None = None
        try:
            self._llm = load_model(plan, requests and ray_nodes.receive(requests))
        except NbkitError as error:
            self._error = LoadError(f"A Ray worker on {socket.gethostname()} could not load the model. {error}")

    def __call__(self, batch: pa.Table) -> pa.Table:
        if self._error:
            return _table(self._error)
        rows: dict[int, Row | Draws] = {}
        try:
            for tasks in _contents(batch):
                answer_rows(client_of(self._llm), self._config, self._samples, tasks, rows.__setitem__)
        except NbkitError as error:
            return _table(error)
        return _table(list(rows.items()))


def load_model(plan: Plan, delivery: Delivery | None) -> Any:
    recipe = plan.source, plan.config, plan.context
    llm = load_in_context(*(delivery.adopt(*recipe) if delivery else recipe))
    for file in delivery.linked if delivery else ():
        file.require_unchanged()
    if model_digest(client_of(llm), files=delivery is None) != plan.digest:
        cure = "the same engine" if delivery else "the same files"
        raise LoadError(
            f"It got {llm.info}, which differs from the model here. Load it with dtype or quant, and give every node "
            f"{cure}."
        )
    return llm


def drive(parent: Parent, plan: Plan, folder: Path, count: int) -> None:
    """Runs in the child. Sends the stage as text, and lists of finished rows."""
    parent.cleanup.append(lambda: shutil.rmtree(folder, ignore_errors=True))
    try:
        _join(plan, folder)
        if plan.address:
            ray_nodes.require_same_nbkit(_nodes_for(plan)[0])
        with closing(ray_nodes.Deliveries(plan.shipment, parent.send)) if plan.shipment else nullcontext() as files:
            _answer(plan, files and files.requests, folder, count, parent.send)
    except Exception as error:
        cure = "Check the cluster and its memory, and run it again."
        raise detached(error, EngineError, "Ray failed", cure) from None
    if plan.address:
        ray.shutdown()


def _join(plan: Plan, folder: Path) -> None:
    if plan.address:
        ray.init(plan.address, runtime_env=plan.runtime_env, log_to_driver=False)
        return
    ray.init(
        "local",
        num_cpus=max(machine.cpu_count(), plan.workers or 1),
        resources={"TPU": 0},  # on finding one, Ray would ask a metadata service about it
        object_store_memory=_STORE_BYTES,
        include_dashboard=False,
        runtime_env=plan.runtime_env,
        log_to_driver=False,
        _temp_dir=str(folder),
    )


def _answer(plan: Plan, requests: Any, folder: Path, count: int, send: Callable[[object], None]) -> None:
    workers, cpus, gpus = _resources(plan)
    workers = min(workers, count)
    size = math.ceil(min(max(_BATCH, plan.config.n_seq_max or 0) / (plan.samples or 1), count / workers))
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    rows = ray.data.from_blocks(_blocks(folder, count, size))
    send(f"loading the model on {workers} worker{'s' * (workers > 1)}")
    spec = registry.find(plan.config.backend or "")
    if spec and spec.sources and "n_threads" in spec.options and plan.config.n_threads is None:
        plan = replace(plan, config=replace(plan.config, n_threads=cpus))
    answered = rows.map_batches(
        Worker,
        fn_constructor_args=(plan, requests),
        batch_size=1,  # a row of the table is a batch already. With GPUs, Ray insists on a size
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=cpus,
        num_gpus=gpus,
        max_restarts=_RETRIES,
        max_task_retries=_RETRIES,
    )
    with _reporting_no_room(plan, cpus, send):
        for batch in answered.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            for answer in _contents(batch):
                if isinstance(answer, NbkitError):
                    raise answer
                send(answer)


@contextmanager
def _reporting_no_room(plan: Plan, cpus: int, send: Callable[[object], None]) -> Iterator[None]:
    """If no node is large enough for a worker, Ray waits in silence for one, which an autoscaler may yet add."""

    def watch() -> None:
        while not ended.wait(_WATCH_S):
            nodes, on_gpu = _nodes_for(plan)
            if not any(node["Resources"]["CPU"] >= cpus for node in nodes):
                send(f"waiting for a node with {cpus} core{'s' * (cpus > 1)}{' and a GPU' * on_gpu} to join")

    ended = threading.Event()
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _blocks(folder: Path, count: int, size: int) -> list[pa.Table]:
    """A block a batch. They are mapped from a file, so that a frame's images are never all in memory."""
    path = str(folder / "batches.arrow")
    with (folder / "rows").open("rb") as file, pa.ipc.new_stream(path, _table(None).schema) as writer:
        for start in range(0, count, size):
            writer.write_table(_table([pickle.load(file) for _ in range(min(size, count - start))]))
    (folder / "rows").unlink()
    return [pa.Table.from_batches([batch]) for batch in pa.ipc.open_stream(pa.memory_map(path))]


def _nodes_for(plan: Plan) -> tuple[list[dict[str, Any]], bool]:
    """The nodes that may get a worker, and whether a worker reserves GPUs."""
    nodes = ray_nodes.working_nodes()
    with_gpus = [node for node in nodes if node["Resources"].get("GPU")]
    # A worker would wait for ever for a GPU of a kind that Ray does not count. A given cluster may yet add CUDA ones.
    on_gpu = plan.on_gpu and bool(with_gpus or (plan.address and (plan.config.device or "").startswith("cuda")))
    return with_gpus if on_gpu else nodes, on_gpu


def _resources(plan: Plan) -> tuple[int, int, float]:
    """The number of workers, and the cores and GPUs of each: as many cores as still lets all the workers fit."""
    (nodes, on_gpu), device = _nodes_for(plan), plan.config.device or ""
    total = int(sum(node["Resources"].get("GPU", 0) for node in nodes))
    cores = [int(node["Resources"]["CPU"]) for node in nodes]
    gpus: float = (plan.config.tensor_parallel_size or len(device.split(","))) if on_gpu else 0
    without_gpus = len(nodes) if plan.address else min(_LOCAL_WORKERS, sum(cores))
    workers = plan.workers or max(1, int(total // gpus) if on_gpu else without_gpus)
    if not plan.address and workers * gpus > total:
        if gpus > 1:
            raise InputError(f"The workers need {workers * gpus} GPUs, and Ray finds {total}. Lower workers.")
        gpus = 10_000 // math.ceil(workers / total) / 10_000  # Ray counts in ten-thousandths
    free = int(ray.available_resources().get("CPU", 0))
    fitting = (share for share in range(free // workers, 1, -1) if sum(each // share for each in cores) >= workers)
    return workers, min(next(fitting, 1), 512), gpus


def _table(value: object) -> pa.Table:
    return pa.table({"pickled": pa.array([pickle.dumps(value)], pa.large_binary())})


def _contents(table: pa.Table) -> Iterator[Any]:
    return map(pickle.loads, table["pickled"].to_pylist())
