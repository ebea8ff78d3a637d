"""llama-server and its tools, built natively from the archive that modelkiln's runtime comes from.

Packaged builds often target old CPUs and are several times slower; beating those means nothing.
`python -m benchmarks.peer` builds them once and prints their folder.
"""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import torch

from modelkiln.formats.gguf.toolchain import source_archive
from modelkiln.stages.cache import cache_dir
from modelkiln_serve.common.errors import MachineError

TOOLS = ("llama-server", "llama-quantize", "llama-imatrix")
_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_BUILD_UI=OFF",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
)


def peer_tool(name: str) -> Path:
    """`MODELKILN_LLAMA_BIN` names the folder of an existing build."""
    folder = os.environ.get("MODELKILN_LLAMA_BIN") or _build()
    if not (found := shutil.which(name, path=folder)):
        raise MachineError(f"{folder} has no {name}; build it there, or unset MODELKILN_LLAMA_BIN")
    return Path(found)


def _build() -> Path:
    archive = source_archive()
    name = archive.name.removesuffix(".tar.gz")
    # Built in place, since the programs hold the paths of their libraries.
    root = cache_dir() / "peer" / name
    build, done = root / "build", root / "done"
    if not done.exists():
        if not shutil.which("cmake"):
            raise MachineError("building llama-server needs cmake; install it")
        print(f"Building llama-server in {root}; this takes minutes, once", file=sys.stderr)
        with tarfile.open(archive) as tar:
            tar.extractall(root / "source", filter="tar")
        source = next((root / "source").glob("*/vendor/llama.cpp"))
        jobs = str(os.cpu_count() or 1)
        # As in `make install`: built by some compilers, the AMX kernels crash.
        has_amx = torch.cpu.get_capabilities().get("amx_int8")
        flags = [f"-DCMAKE_{name}_FLAGS=-mno-amx-int8" for name in ("C", "CXX") if has_amx]
        for arguments in (
            ["-S", source, "-B", build, *_OPTIONS, *flags],
            ["--build", build, "--config", "Release", "-j", jobs, "--target", *TOOLS],
        ):
            with (root / "build.log").open("ab") as log:
                if subprocess.run(["cmake", *arguments], stdout=log, stderr=log).returncode:
                    raise MachineError(f"building llama-server failed; see {log.name}")
        done.touch()
    return build / "bin"


if __name__ == "__main__":
    print(peer_tool("llama-server").parent)
