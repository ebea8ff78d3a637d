"""Peak memory and time of `publish` and `pull` for one large file, on each destination.

    python -m benchmarks.publish_memory [--size 2GB]

Needs the dev extra, docker-registry, and free disk for five times the size. The servers run on
loopback; moto keeps several copies of the file in its own memory.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

from modelkiln.repository.artifact import describe_files
from modelkiln.repository.sealing import seal
from modelkiln_serve.common.sizes import format_size, parse_size
from tests.destinations import servers
from tests.destinations.hub_server import WRITE_TOKEN, Hub
from tests.support.artifacts import add_artifact

LIMIT_BYTES = 300 * 10**6
KINDS = ("folder", "hub", "oci", "s3")


def write_artifact(root: Path, size: int) -> None:
    artifact = add_artifact(root)
    with (artifact.folder / artifact.manifest.entrypoint).open("wb") as file:
        for start in range(0, size, 2**24):
            file.write(os.urandom(min(2**24, size - start)))
    artifact.manifest.files = describe_files(artifact.folder)
    artifact.manifest.gated_digest = ""
    artifact = seal(artifact)


@contextmanager
def destination(kind: str, folder: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """Its address, and the environment that reaches it."""
    if kind == "hub":
        with Hub(folder / "hub") as hub:
            settings = {"HF_ENDPOINT": hub.url, "HF_TOKEN": WRITE_TOKEN, "HF_HUB_DISABLE_XET": "1"}
            yield "hf://acme/large", settings
    elif kind == "oci":
        with servers.docker_registry("docker-registry", folder) as host:
            yield f"oci://{host}/large", {"DOCKER_CONFIG": str(folder)}
    elif kind == "s3":
        with servers.moto_s3(folder) as host:
            httpx.put(f"http://{host}/large").raise_for_status()
            yield "s3://large/models", servers.AWS_SETTINGS | {"AWS_ENDPOINT_URL": f"http://{host}"}
    else:
        yield str(folder / "published"), {}


def measure(arguments: list[str | Path], settings: dict[str, str]) -> tuple[float, int]:
    """Seconds, and the peak resident memory of the command's process."""
    started = time.monotonic()
    command = [sys.executable, "-m", "modelkiln", *arguments]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, env=os.environ | settings, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read().decode())
    return time.monotonic() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=parse_size, default="2GB")
    parser.add_argument("--only", choices=KINDS)
    options, peaks = parser.parse_args(), []
    print(f"One file of {format_size(options.size)}")
    with tempfile.TemporaryDirectory() as scratch:
        models, work = Path(scratch, "models"), Path(scratch, "work")
        write_artifact(models, options.size)
        for kind in [options.only] if options.only else KINDS:
            work.mkdir()
            with destination(kind, work) as (address, settings):
                for command in (["publish", models, address], ["pull", address, work / "pulled"]):
                    seconds, peak = measure(command, settings)
                    peaks.append(peak)
                    print(
                        f"{kind:<7}{command[0]:<8}{seconds:6.1f} s {format_size(peak):>10}",
                        flush=True,
                    )
            shutil.rmtree(work)
    if max(peaks) >= LIMIT_BYTES:
        sys.exit(f"over the limit of {format_size(LIMIT_BYTES)}")


if __name__ == "__main__":
    main()
