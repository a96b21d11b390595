"""The nodes of a given Ray cluster: checking their nbkit, and sending the model once to each that gets a worker."""

from __future__ import annotations

import pickle
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, cast

import ray
import ray.cloudpickle
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nbkit.core import machine
from nbkit.core.errors import LoadError, NbkitError, detached
from nbkit.models import ray_standalone
from nbkit.models.mapping.shipping import Delivery, Mirror, Sender, Shipment

_NODES_AT_ONCE = 8
_NAMED_NODES = 3
_CLEANUP_S = 30

ray.cloudpickle.register_pickle_by_value(ray_standalone)


def working_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]


def require_same_nbkit(nodes: Sequence[dict[str, Any]]) -> None:
    """With other code, a worker might fail to read its rows, or answer them differently."""
    check, own = ray.remote(ray_standalone.installed), ray_standalone.installed()
    assert own is not None
    problems = []
    for node, answer in [(node, check.options(**_on(node["NodeID"])).remote()) for node in nodes]:
        try:
            theirs = ray.get(answer)
        except RayError:
            if any(each["NodeID"] == node["NodeID"] for each in working_nodes()):
                raise
            continue
        if theirs is None:
            problems.append(f"{_name(node)} has no nbkit")
        elif theirs != own:
            problems.append(f"{_name(node)} has {'other code as ' * (theirs[0] == own[0])}nbkit {theirs[0]}")
    if problems:
        more = [f"{len(problems) - _NAMED_NODES} more differ too"] * (len(problems) > _NAMED_NODES)
        raise LoadError(
            f"Every Ray node needs the nbkit that runs here ({own[0]}), but {', '.join(problems[:_NAMED_NODES] + more)}"
            ". Install this one in the Python that runs Ray there."
        )


def receive(requests: Any) -> Delivery:
    """In a worker: wait until the model is on its node."""
    answer = pickle.loads(ray.get(requests.ask.remote(ray.get_runtime_context().get_node_id())))
    if isinstance(answer, NbkitError):
        raise answer
    return cast(Delivery, answer)


class Deliveries:
    """In the driver, which alone can read the caller's files: answers each node that asks through `requests`."""

    def __init__(self, shipment: Shipment, stage: Callable[[str], None]) -> None:
        self._shipment, self._sender, self._stage = shipment, Sender(shipment), stage
        here = _on(ray.get_runtime_context().get_node_id())
        self.requests: Any = ray.remote(ray_standalone.Requests).options(max_concurrency=100_000, **here).remote()
        self._stores: list[Any] = []
        self._sent: dict[str, tuple[int, int]] = {}
        self._shown, self._showing = "", threading.Lock()
        self._pool = ThreadPoolExecutor(_NODES_AT_ONCE)
        threading.Thread(target=self._serve, daemon=True).start()

    def close(self) -> None:
        """Delete the nodes' copies. Without this call, they do so a moment after the driver has gone."""
        self._pool.shutdown(wait=False, cancel_futures=True)
        closing = [store.close.remote() for store in self._stores]
        ray.wait(closing, num_returns=len(closing), timeout=_CLEANUP_S)
        ray.kill(self.requests)

    def _serve(self) -> None:
        with suppress(RayError, RuntimeError):  # either means that it has been closed
            while True:
                self._pool.submit(self._deliver, ray.get(self.requests.next_node.remote()))

    def _deliver(self, node: str) -> None:
        answer: Delivery | NbkitError
        try:
            require_same_nbkit([each for each in ray.nodes() if each["NodeID"] == node])  # it may have joined late
            store = ray.remote(Store).options(lifetime="detached", **_on(node)).remote(self.requests)
            self._stores.append(store)
            (remote := _Remote(store)).open(self._shipment)
            answer = self._sender.fill(cast(Mirror, remote), partial(self._report, node))
        except Exception as error:
            answer = detached(error, LoadError, "Sending it failed", "Check that node, and run it again.")
        self.requests.answer.remote(node, pickle.dumps(answer))

    def _report(self, node: str, done: int, total: int) -> None:
        with self._showing:
            self._sent[node] = done, total
            done, total = map(sum, zip(*self._sent.values(), strict=True))
            nodes = f"{len(self._sent)} node{'s' * (len(self._sent) > 1)}"
            sending = f"sending the model to {nodes}, {100 * done // max(total, 1)}% of {machine.size_text(total)}"
            if (stage := sending if done < total else "loading the model") != self._shown:
                self._shown = stage
                self._stage(stage)


class Store:
    """The actor that holds a node's `Mirror`. It is detached, so that it can clean up after a killed driver."""

    def __init__(self, requests: Any) -> None:
        self._mirror: Mirror | None = None
        self._lock, self._closed = threading.Lock(), False
        itself = ray.get_runtime_context().current_actor
        threading.Thread(target=self._end_with, args=(requests, itself), daemon=True).start()

    def call(self, method: str, *arguments: Any) -> Any:
        """`open`, or a method of the mirror. An error is returned, since Ray would wrap a raised one."""
        with self._lock:
            try:
                if self._closed:
                    raise LoadError("The run has ended.")
                if method != "open":
                    return getattr(self._mirror, method)(*arguments)
                self._mirror = Mirror(*arguments)
            except NbkitError as error:
                return error
        return None

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._mirror:
                self._mirror.close()

    def _end_with(self, requests: Any, itself: Any) -> None:
        with suppress(RayError):
            ray.get(requests.wait_for_ever.remote())
        self.close()
        ray.kill(itself)


class _Remote:
    """A store, with its mirror's methods."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)

    def _call(self, method: str, *arguments: Any) -> Any:
        if isinstance(result := ray.get(self._store.call.remote(method, *arguments)), NbkitError):
            raise result
        return result


def _on(node: str) -> dict[str, Any]:
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def _name(node: dict[str, Any]) -> str:
    return f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"
