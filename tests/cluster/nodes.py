"""Real Ray nodes on loopback, each with a cache of its own."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from modelkiln.stages.cache import cache_dir
from modelkiln.stages.cache.pruning import TOOLCHAINS

# The second is how Ray is told to listen on loopback alone, on any system.
RAY_SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_START = """
import os, sys
from ray.cluster_utils import Cluster
cluster = Cluster()
for cache, resources in zip(sys.argv[1:], ({"device:CPU": 1}, {})):
    os.environ["MODELKILN_CACHE"] = cache
    cluster.add_node(memory=4 * 10**9, resources=resources, include_dashboard=False)
print(cluster.address, flush=True)
sys.stdin.read()
"""


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@dataclass
class Node:
    cache: Path

    def entries(self, kind):
        return list(self.cache.glob(f"{kind}/*/.digests"))

    def gates_run(self):
        return {json.loads(f.read_text())["gate"] for f in self.cache.glob("gates/*/result.json")}


@dataclass
class Cluster:
    process: psutil.Popen
    address: str
    head: Node
    builder: Node

    def processes(self):
        return self.process.children(recursive=True)

    def kill_builder(self):
        """All its processes at once, as a power cut would."""
        own = []
        for process in self.processes():
            with suppress(psutil.Error):
                if process.name() == "raylet" and self._is_builders(process):
                    own += [process, *process.children(recursive=True)]
        assert own
        _kill(own)

    def _is_builders(self, process):
        return process.environ()["MODELKILN_CACHE"] == str(self.builder.cache)


def _kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@contextmanager
def two_nodes(folder):
    """The head advertises the device, and the builder does not."""
    nodes = [Node(folder / name) for name in ("head", "builder")]
    for node in nodes:
        node.cache.mkdir()
        for name in TOOLCHAINS:
            (node.cache / name).symlink_to((cache_dir() / name).resolve())
    # Without this file, Ray asks the clouds' metadata addresses where it is, statistics or not.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as short:
        env = os.environ | {"HOME": str(folder), "RAY_TMPDIR": short}
        command = [sys.executable, "-c", _START, *(node.cache for node in nodes)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with psutil.Popen(command, env=env, **pipes) as process:
            try:
                address = next(line for line in process.stdout if line.startswith("127.0.0.1:"))
                yield Cluster(process, address.strip(), *nodes)
            finally:
                _kill([*process.children(recursive=True), process])
