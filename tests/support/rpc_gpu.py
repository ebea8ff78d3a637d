"""A GPU for llama.cpp, made of its RPC backend and a process on loopback with its own memory.

A process lists its devices once, so only a child that is given `env` sees it.
"""

import ctypes
import hashlib
import mmap
import os
import socket
import subprocess
import sys
import tarfile
import tempfile
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

_SOURCE = Path(__file__).with_suffix(".cpp")


class Memory(ctypes.Structure):
    """The device's bytes. It refuses an allocation that would pass `total`."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("total", "used", "peak"))

    @classmethod
    def mapped(cls, path):
        with Path(path).open("r+b") as file:
            return cls.from_buffer(mmap.mmap(file.fileno(), 0))


def backend_library():
    """Compiles the RPC backend alone, in seconds, and keeps it beside llama.cpp's source."""
    from modelkiln.formats.gguf.toolchain import RUNTIME_VERSION, source_archive
    from modelkiln.stages.cache import cached_folder
    from tests.support.programs import program

    def build(folder):
        libraries = Path(find_spec("llama_cpp").origin).with_name("lib")
        with tempfile.TemporaryDirectory() as scratch, tarfile.open(source_archive()) as archive:
            for member in archive:
                if member.isfile() and "/vendor/llama.cpp/ggml/" in member.name:
                    name = Path(member.name)
                    if name.parent.name in ("include", "src", "ggml-rpc"):
                        Path(scratch, name.name).write_bytes(archive.extractfile(member).read())
            command = [program("c++"), "-std=c++17", "-shared", "-fPIC", "-pthread", "-DNDEBUG"]
            command += ["-I.", _SOURCE, "log.cpp", "transport.cpp", "-o", folder / "rpc.so"]
            command += [f"-L{libraries}", "-lggml", "-lggml-base", "-lggml-cpu"]
            subprocess.run(command, cwd=scratch, check=True)

    key = f"{RUNTIME_VERSION}-rpc-{hashlib.sha256(_SOURCE.read_bytes()).hexdigest()[:12]}"
    return cached_folder("llama-cpp-source", key, build) / "rpc.so"


@contextmanager
def rpc_gpu(folder):
    """Yields the device's `Memory`, of 2 GB at first, and the environment in which it is GPU.0."""
    library, counters = backend_library(), folder / "memory"
    counters.write_bytes(Memory(total=2 * 10**9))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-P", __file__, library, str(port), counters]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout.readline() == "listening\n"
            env = {"GGML_BACKEND_PATH": str(library), "TEST_GPU_ADDRESS": f"127.0.0.1:{port}"}
            yield Memory.mapped(counters), os.environ | env
        finally:
            server.kill()


if __name__ == "__main__":
    import llama_cpp  # noqa: F401  (it loads ggml)

    ctypes.CDLL(sys.argv[1]).serve(int(sys.argv[2]), ctypes.byref(Memory.mapped(sys.argv[3])))
