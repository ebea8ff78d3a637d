"""Whole commands with every gate on, in turn with the bare converters."""

import shutil
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.export.checkpoints import MODEL, base_model
from benchmarks.export.commands import STOCK_FILE, Machine, Steal, program, timed
from benchmarks.peer import peer_tool
from modelkiln.formats.gguf.toolchain import converter_folder

_TARGETS = {("openvino", "cold"): 1.4, ("openvino", "cold, default effort"): 2.2}
_TARGETS |= {("openvino", "nothing changed"): 0.06}
_QUANTS = {"openvino": ("int4", "int8"), "gguf": ("Q4_K_M", "Q8_0")}


def _bare(format: str, folder: Path) -> float:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    if format == "openvino":
        options = "--weight-format", "int4", "--group-size", "64", "--model", MODEL
        return timed(program("optimum-cli"), "export", "openvino", *options, folder)[0]
    script, floats = converter_folder() / "convert_hf_to_gguf.py", folder / "floats.gguf"
    quantizer = peer_tool("llama-quantize")
    converting = timed(sys.executable, script, base_model(), "--outfile", floats)[0]
    return converting + timed(quantizer, floats, folder / "small.gguf", "Q4_K_M")[0]


def _round(format: str, work: Path) -> Iterator[tuple[str, float]]:
    yield "bare", _bare(format, work / "bare")
    machine, (quant, other) = Machine(work / "ours"), _QUANTS[format]
    cases = {"cold": quant, "nothing changed": quant, f"second variant ({other})": other}
    for case, variant in cases.items():
        seconds, made = machine.run("export", MODEL, "--quant", variant, *STOCK_FILE)
        if any(gate["status"] != "passed" for gate in made["gates"]):
            sys.exit(f"{case}: a gate did not run")
        yield case, seconds
    machine = Machine(work / "ours")
    for case in ("cold, default effort", "nothing changed, default effort"):
        yield case, machine.run("export", MODEL, "--quant", quant)[0]


def report(work: Path, formats: list[str], rounds: int) -> None:
    print(f"\n{MODEL}: medians of {rounds} rounds, each a ratio to its own round's bare run\n")
    print("| Format | Case | Seconds | Ratio | Range | Target | Stolen CPU |\n" + "|---" * 7 + "|")
    for format in formats:
        # Unmeasured, so that neither side pays for the first read of the libraries.
        _bare(format, work / "bare")
        times, steal = defaultdict(list), Steal()
        for _ in range(rounds):
            for case, seconds in _round(format, work):
                times[case].append(seconds)
        for case, seconds in times.items():
            ratios = [ours / bare for ours, bare in zip(seconds, times["bare"], strict=True)]
            cells = [format, case, f"{median(seconds):.1f}", f"{median(ratios):.3f}x"]
            cells += [f"{min(ratios):.3f} to {max(ratios):.3f}"]
            cells += [f"{target}x" if (target := _TARGETS.get((format, case))) else ""]
            print(f"| {' | '.join(cells)} | {steal} |", flush=True)
