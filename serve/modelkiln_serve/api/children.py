"""Starts the front's child processes."""

import asyncio
import os
import sys
from importlib.resources import files
from pathlib import Path
from subprocess import PIPE

from modelkiln_serve.common.telemetry import TELEMETRY_OFF


async def spawn(module: str) -> asyncio.subprocess.Process:
    """Starts a child process that runs `main` of that module of `worker/`."""
    environment = os.environ | TELEMETRY_OFF
    environment.pop("MODELKILN_API_KEY", None)
    # NumPy's BLAS threads would only take memory: the engines multiply no matrices with it.
    environment.setdefault("OPENBLAS_NUM_THREADS", "1")
    # A step reads every weight, which takes fewer lookups of addresses from huge pages.
    environment.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
    # Wherever this copy of the package is, installed or not, the child must run the same one.
    root = str(Path(str(files("modelkiln_serve"))).parent)
    start = f"import sys; sys.path.insert(0, {root!r}); import modelkiln_serve; del sys.path[0]; "
    start += f"from modelkiln_serve.worker.{module} import main; main()"
    return await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-c", start, stdin=PIPE, stdout=PIPE, env=environment
    )
