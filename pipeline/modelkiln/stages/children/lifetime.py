"""Starts and stops process groups that end with their parent, even if that is killed outright.

As a program, it runs its arguments as a command under that rule.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from modelkiln.stages import PACKAGE_FOLDERS
from modelkiln_serve.common.telemetry import TELEMETRY_OFF

_PARENT = "MODELKILN_PARENT_PID"


def start_module(module: str, *arguments: str, **options: Any) -> "subprocess.Popen[bytes]":
    """Runs the `main` of one of our modules, in a group of its own."""
    # -P keeps a user's own modules in the working directory off the path. Our roots are put
    # back only if they are not installed locations, which have their own rank.
    roots = [str(folder.parent) for folder in PACKAGE_FOLDERS]
    code = (
        f"import sys; sys.path[:0] = [root for root in {roots!a} if root not in sys.path]; "
        f"import {module} as module; sys.exit(module.main())"
    )
    environment = options.pop("env", os.environ) | TELEMETRY_OFF
    environment |= {_PARENT: str(os.getpid()), "PYTHONUTF8": "1"}
    command = [sys.executable, "-P", "-c", code, *arguments]
    return subprocess.Popen(command, env=environment, start_new_session=True, **options)


def stop(process: "subprocess.Popen[bytes]", grace: float = 0) -> None:
    """Ends a process and all that it started.

    With `grace`, its first child gets SIGTERM, and the process has that many seconds to exit before
    all are killed.
    """
    try:
        family = psutil.Process(process.pid).children(True) if process.poll() is None else []
    except psutil.Error:
        family = []
    if grace:
        for member in family[:1]:
            with suppress(psutil.Error):
                member.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(grace)
    _kill_group(process.pid, family)
    process.kill()
    process.wait()


def _kill_group(leader: int, family: list[psutil.Process]) -> None:
    for member in family:
        with suppress(psutil.Error):
            member.kill()
    if sys.platform != "win32":
        with suppress(OSError):
            os.killpg(leader, signal.SIGKILL)


def end_with_parent() -> None:
    """Starts a thread that kills this process group once its parent is gone.

    The process must have been started by `start_module`.
    """
    parent = int(os.environ[_PARENT])

    def alive() -> bool:
        return psutil.pid_exists(parent) if sys.platform == "win32" else os.getppid() == parent

    def watch() -> None:
        while alive():
            time.sleep(0.1)
        _kill_group(os.getpid(), psutil.Process().children(True))
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def describe_exit(code: int) -> str:
    return f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"


def main() -> None:
    end_with_parent()
    try:
        code = subprocess.call(sys.argv[1:])
    except OSError as error:
        sys.exit(f"cannot run {sys.argv[1]}: {error.strerror}")
    print(f"{Path(sys.argv[1]).name} {describe_exit(code)}", file=sys.stderr)
    sys.exit(code if code >= 0 else 128 - code)
