"""`python -m benchmarks.serving.busy`: free chat beside one busy process, against our idle speed.

Each round times the same chats both ways. The busy process starts just before its chats, so the
time that the server takes to notice it counts.
"""

import argparse
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

from benchmarks.serving import servers
from benchmarks.serving.__main__ import SAMPLINGS, artifact
from benchmarks.serving.load import fresh_chat, run_clients
from modelkiln_serve.model.settings import ServeOptions

_CHATS = 3
# It ends with its parent, even a killed one.
_SPIN = "import os\nparent = os.getppid()\nprint(flush=True)\nwhile os.getppid() == parent: pass"


@contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", _SPIN], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout is not None
            process.stdout.readline()
            yield
        finally:
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    sizes = ServeOptions(context=2048, parallel=4)
    spec = artifact("HuggingFaceTB/SmolLM2-135M-Instruct", "Q4_0", sizes)
    source, sampling = random.Random(0), SAMPLINGS["default"] | {"cache_prompt": False}
    speeds = []
    with servers.modelkiln(spec) as server:
        for _ in range(rounds + 1):
            chats = [[fresh_chat(source) for _ in range(_CHATS)]]
            time.sleep(0.5)  # The server must see that the cores are free again.
            idle = run_clients(server.port, chats, sampling).tokens_per_second
            with busy_process():
                speeds.append((idle, run_clients(server.port, chats, sampling).tokens_per_second))
    # The first round warms up.
    idle, busy = map(median, zip(*speeds[1:], strict=True))
    ratios = [beside / alone for alone, beside in speeds[1:]]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print("| Rounds | Idle, tok/s | Beside a busy process | Ratio |\n" + "|---" * 4 + "|")
    print(f"| {rounds} | {idle:.0f} | {busy:.0f} | **{median(ratios):.2f}** ({spread}) |")


if __name__ == "__main__":
    main()
