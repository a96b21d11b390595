"""A Ray cluster of separate hosts on this machine. It needs Linux, root, iproute2 and util-linux.

Each host has a network namespace with no route out, and a mount namespace that shows it one folder of its own and none
of the caller's. The caller is on the head's network, and shares only the folder of Ray's sockets with it.
"""

import contextvars
import ctypes
import json
import os
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from huggingface_hub import constants

import nbkit
from nbkit.core.files import cache_dir
from nbkit.models.mapping.cluster import local_environment

HOSTS = {"head": "192.0.2.1", "one": "192.0.2.2", "two": "192.0.2.3"}  # addresses that are reserved for examples
WORKERS = ("one", "two")
ADDRESS = f"{HOSTS['head']}:6379"
_PACKAGE = Path(nbkit.__file__).parent
_NEW_MOUNTS, _NEW_NETWORK = 0x20000, 0x40000000
# `ray start` joins a cluster only with the search for a node's own address on, which opens a socket towards a public
# DNS server. So a node is started as in `ray.cluster_utils`, and is told its address.
_NODE = """
import json, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
options = json.loads(sys.argv[1])
node = Node(RayParams(**options), head="gcs_address" not in options)
print("started", flush=True)
sys.stdin.read()
"""


def _run(*command):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout


class Cluster:
    """On each host, `base` is its own folder, which the tests find at `base / host`."""

    def __init__(self, base, hidden, stack):
        self.base, self._stack, self._nodes = base, stack, {}
        self._hidden = [*hidden, _PACKAGE, cache_dir(), Path(constants.HF_HUB_CACHE)]
        self._spaces = {host: f"{base.name}-{host}" for host in HOSTS}
        self._token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        (base / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{ip} {host}\n" for host, ip in HOSTS.items()))
        (base / "nsswitch.conf").write_text("hosts: files\n")  # so no name server is ever asked
        (base / "ray").symlink_to(base / "head/ray")
        self._connect()
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name, value in {**local_environment(base), **self._token}.items():
            if name.startswith("RAY_"):
                patch.setenv(name, value)
        self._caller = stack.enter_context(ThreadPoolExecutor(1, initializer=self._enter_the_heads_network))
        for host in HOSTS:
            for folder in ("home", "tmp"):
                (base / host / folder).mkdir(parents=True)
            stack.callback(self.end, host)
        for host in WORKERS:
            shutil.copytree(_PACKAGE, self.package_on(host))
        self.start("head")

    def call(self, function, *arguments, **options):
        """Calls it on a thread that is on the cluster's network, as are the processes that it starts."""
        return self._caller.submit(contextvars.copy_context().run, function, *arguments, **options).result()

    def start(self, *hosts):
        """Starts Ray on those of the hosts where it does not run."""
        started = {host: self._launch(host) for host in hosts if host not in self._nodes}
        self._nodes.update(started)
        for node in started.values():
            assert node.stdout.readline() == "started\n"

    def end(self, host):
        """Kills every process of a host, which gets no chance to say so."""
        for _ in range(2):  # one may have been starting another
            for process in self.processes(host):
                with suppress(psutil.Error):
                    process.send_signal(signal.SIGKILL)
        if node := self._nodes.pop(host, None):
            node.communicate()

    def processes(self, host):
        found = []
        for pid in map(int, _run("ip", "netns", "pids", self._spaces[host]).split()):
            with suppress(psutil.Error):
                found += [psutil.Process(pid)] * (pid != os.getpid())
        return found

    def package_on(self, host):
        return self.base / host / "lib/nbkit"

    def files_on(self, host):
        """What nbkit and the hub's client have stored there."""
        return [Path(folder, name) for folder, _, names in os.walk(self.base / host / "home/.cache") for name in names]

    def sees(self, host, path):
        return Path(f"/proc/{self._nodes[host].pid}/root", *Path(path).resolve().parts[1:]).exists()

    def received_bytes(self, host):
        return json.loads(self._ip(host, "-json -stats link show eth0"))[0]["stats64"]["rx"]["bytes"]

    def attempts_to_leave(self):
        """How often the kernel has found no route for a connection or a packet, on any host."""
        count = 0
        for space in self._spaces.values():
            tables = _run("nsenter", f"--net=/run/netns/{space}", "cat", "/proc/net/snmp").splitlines()
            count += int(dict(zip(tables[0].split(), tables[1].split(), strict=True))["OutNoRoutes"])
        return count

    def _ip(self, host, command):
        return _run("ip", "-netns", self._spaces[host], *command.split())

    def _connect(self):
        for host, space in self._spaces.items():
            _run("ip", "netns", "add", space)
            self._stack.callback(_run, "ip", "netns", "delete", space)
            self._ip(host, "link set lo up")
        self._ip("head", "link add eth0 type bridge")
        for host in WORKERS:
            self._ip("head", f"link add to-{host} type veth peer name eth0 netns {self._spaces[host]}")
            self._ip("head", f"link set to-{host} master eth0 up")
        for host, address in HOSTS.items():
            self._ip(host, f"address add {address}/24 dev eth0")
            self._ip(host, "link set eth0 up")

    def _name_mounts(self):
        return [["mount", "--bind", self.base / name, f"/etc/{name}"] for name in ("hosts", "nsswitch.conf")]

    def _enter_the_heads_network(self):
        libc = ctypes.CDLL(None, use_errno=True)
        with Path("/run/netns", self._spaces["head"]).open() as space:
            if libc.unshare(_NEW_MOUNTS) or libc.setns(space.fileno(), _NEW_NETWORK):
                raise OSError(ctypes.get_errno(), "cannot enter the namespaces")
        for command in [["mount", "--make-rprivate", "/"], *self._name_mounts()]:
            _run(*command)

    def _launch(self, host):
        options = {"node_ip_address": HOSTS[host], "num_cpus": int(host != "head"), "num_gpus": 0}
        options |= {"resources": {"TPU": 0}, "object_store_memory": 200 << 20, "include_log_monitor": False}
        if host == "head":
            options |= {"gcs_server_port": 6379, "include_dashboard": False, "temp_dir": str(self.base / "ray")}
            options |= {"_system_config": {"health_check_period_ms": 500}}
        else:
            options["gcs_address"] = ADDRESS
        editable = Path(sysconfig.get_path("purelib")).glob("*nbkit*.pth")
        commands = [
            ["hostname", host],
            *self._name_mounts(),
            *(["mount", "--bind", os.devnull, link] for link in editable),
            *(["mount", "-t", "tmpfs", "none", path] for path in [*self._hidden, Path("/dev/shm")] if path.exists()),
            ["mount", "--bind", self.base / host, self.base],
            ["cd", self.base],
            ["exec", os.path.realpath(sys.prefix) + "/bin/python", "-c", _NODE, json.dumps(options)],
        ]
        env = {**local_environment(self.base / host / "home"), **self._token, "PATH": os.environ["PATH"]}
        env |= {"HOME": self.base / "home", "TMPDIR": self.base / "tmp", "PYTHONPATH": self.base / "lib"}
        script = " && ".join(shlex.join(map(str, command)) for command in commands)
        return subprocess.Popen(
            ["nsenter", f"--net=/run/netns/{self._spaces[host]}", "unshare", "--mount", "--uts", "sh", "-c", script],
            env={**env, "HF_HUB_OFFLINE": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )


@contextmanager
def separate_hosts(*hidden):
    """A cluster whose head runs. Its hosts see neither these folders, nor the caller's caches, nor its nbkit."""
    with ExitStack() as stack:
        base = stack.enter_context(tempfile.TemporaryDirectory(prefix="nbkit-", dir="/tmp"))  # sockets' paths are short
        yield Cluster(Path(base), hidden, stack)
