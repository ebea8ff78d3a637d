"""The fit gate's estimate beside the server's measured memory, with the KV cache full.

`python -m benchmarks.memory`
"""

import random
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

import modelkiln
from modelkiln.gates.probes.servers import bundled_server
from modelkiln.stages.cache import cache_dir
from modelkiln_serve.catalog import discover
from modelkiln_serve.engines.memory import fit_model
from modelkiln_serve.model.files import read_facts
from modelkiln_serve.model.settings import ServeOptions

CASES = {
    ("SmolLM2-135M-Instruct", "int4"): ((512, 2), (1024, 4)),
    ("ibm-granite/granite-4.0-350m", "int4"): ((512, 2),),
    ("SmolLM2-1.7B-Instruct", "int4"): ((256, 2),),
    ("SmolLM3-3B", "int4"): ((256, 2),),
    ("SmolLM2-135M-Instruct", "Q4_K_M"): ((512, 2), (1024, 4)),
    ("SmolLM2-360M-Instruct", "Q4_K_M"): ((256, 2), (512, 3)),
    ("SmolLM2-1.7B-Instruct", "Q4_K_M"): ((256, 2),),
    ("SmolLM3-3B", "Q4_K_M"): ((256, 2),),
}
REPLY_TOKENS = 4


def _processes(folder: Path) -> list[psutil.Process]:
    """Finds the server that serves `folder`, and its engine."""
    server = next(c for c in psutil.Process().children() if str(folder) in c.cmdline())
    return [server, *server.children(True)]


def needed_bytes(folder: Path) -> int:
    """Counts their own memory, and the pages of mapped files that they have read since a reset."""
    with suppress(psutil.Error):
        maps = (each for process in _processes(folder) for each in process.memory_maps(False))
        return sum(max(each.anonymous, each.referenced) for each in maps)
    return 0


def measure(folder: Path, name: str, vocabulary: int, context: int, parallel: int) -> int:
    """Returns the peak while every slot holds a different prompt as long as the context.

    A first request comes before, in which OpenVINO repacks the weights. The system can then drop
    whatever is not read again of their file.
    """
    chance, length = random.Random(0), context - REPLY_TOKENS
    prompts = [chance.choices(range(100, vocabulary), k=length) for _ in range(parallel)]
    settings = [f"--set=context={context}", f"--set=parallel={parallel}"]
    readings, done = [], threading.Event()

    def watch() -> None:
        while not done.wait(0.2):
            readings.append(needed_bytes(folder))

    with (
        tempfile.TemporaryDirectory() as logs,
        bundled_server(folder, settings, Path(logs), 3600) as server,
        ThreadPoolExecutor(parallel + 1) as pool,
    ):
        server.ask(name, [100] * 8, max_tokens=REPLY_TOKENS)
        for process in _processes(folder):
            Path(f"/proc/{process.pid}/clear_refs").write_text("1")
        pool.submit(watch)
        try:
            list(pool.map(lambda ids: server.ask(name, ids, max_tokens=REPLY_TOKENS), prompts))
        finally:
            done.set()
        return max([*readings, needed_bytes(folder)])


def main() -> None:
    print("| Model | Quant | Context x parallel | Estimate MB | Measured MB | Ratio |")
    print("|---|---|---|---|---|---|")
    repository = cache_dir() / "benchmarks" / "memory"
    for (size, quant), settings in CASES.items():
        model = size if "/" in size else f"HuggingFaceTB/{size}"
        if not (folder := repository / model / quant).exists():
            skip = {"gates.skip": ["behaviour", "tasks"]}
            modelkiln.export(model, quant=quant, effort="fast", out=repository, settings=skip)
        (spec,) = discover(folder)
        facts = read_facts(spec.format, spec.path)
        for context, parallel in settings:
            options = ServeOptions(context=context, parallel=parallel)
            fit = fit_model(spec.format, "CPU", facts.shape, facts.weight_bytes, options)
            peak = measure(folder, model, facts.shape.vocabulary, context, parallel)
            cells = [size, quant, f"{context} x {parallel}"]
            cells += [f"{fit.total_bytes / 1e6:.0f}", f"{peak / 1e6:.0f}"]
            print(f"| {' | '.join(cells)} | {fit.total_bytes / peak:.2f} |", flush=True)


if __name__ == "__main__":
    main()
