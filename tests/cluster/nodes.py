"""Real Ray nodes on loopback, each with a cache of its own."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from pipeline.cache import cache_dir
from pipeline.cache.pruning import TOOLCHAINS

# The second is how Ray is told to listen on loopback alone, on any system.
RAY_SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@dataclass
class Node:
    process: psutil.Process
    cache: Path

    def family(self):
        with suppress(psutil.NoSuchProcess):
            return [self.process, *self.process.children(recursive=True)]
        return []

    def kill(self):
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def entries(self, kind):
        return list(self.cache.glob(f"{kind}/*/.digests"))

    def gates_run(self):
        return {json.loads(f.read_text())["gate"] for f in self.cache.glob("gates/*/result.json")}


@contextmanager
def ray_node(folder, *options):
    (folder / "cache").mkdir(parents=True)
    for name in TOOLCHAINS:
        (folder / "cache" / name).symlink_to((cache_dir() / name).resolve())
    # Without this file, Ray asks the clouds' metadata addresses where it is, statistics or not.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    env = os.environ | RAY_SETTINGS | {"HOME": str(folder), "MODELKILN_CACHE": f"{folder}/cache"}
    command = [Path(sys.executable).with_name("ray"), "start", "--block", "--disable-usage-stats"]
    command += ["--node-ip-address=127.0.0.1", "--num-cpus=1", "--object-store-memory=100000000"]
    command += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    with (log := folder / "log").open("wb") as output:
        process = subprocess.Popen([*command, *options], env=env, stdout=output, stderr=output)
    node = Node(psutil.Process(process.pid), folder / "cache")
    try:
        wait_for(lambda: "Ray runtime started" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield node
    finally:
        node.kill()
        process.wait()
