"""Times one export of a ladder beside a cold export of each of its rungs.

The ladder should take less than half as long as they do together, and give the same files.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

import modelkiln
from benchmarks.export.commands import Machine, Steal
from modelkiln.stages.cache import cache_dir

MODEL = "ibm-granite/granite-4.0-350m"
_RUNG_KEYS = ("format", "quant", "variant", "group_size", "ratio")
# A rung that fails a gate has taken its time too.
_GATE_FAILED = 1


def _ladder(work: Path, arguments: list[str], keep: Path | None) -> tuple[float, dict[str, str]]:
    """Returns its seconds, and the digest of each rung that it stored."""
    log = keep and keep / "export.txt"
    seconds, _ = Machine(work).command("export", *arguments, allowed=_GATE_FAILED, log=log)
    stored = modelkiln.list_artifacts(work / "models").artifacts
    if keep:
        shutil.move(work / "models", keep)
    return seconds, {made.variant: made.digest for made in stored}


def _alone(work: Path, arguments: list[str], target: dict, rungs: dict[str, str]) -> float:
    """Exports one rung from cold, prints its row, and returns its seconds."""
    keys = {key: value for key, value in target.items() if key in _RUNG_KEYS}
    own = f"--set=targets={json.dumps([keys])}"
    seconds, made = Machine(work).run("export", *arguments, own, allowed=_GATE_FAILED)
    if made["error"]:
        sys.exit(made["error"])
    failed = [gate["gate"] for gate in made["gates"] if gate["status"] == "failed"]
    same = "the same bytes" if rungs.get(made["variant"]) == made["digest"] else "other bytes"
    cells = (
        made["variant"],
        f"{seconds:.0f}",
        (made["quantization"] or {}).get("method", ""),
        f"failed {', '.join(failed)}" if failed else "stored",
        same if made["variant"] in rungs else "left out",
    )
    print(f"| {' | '.join(cells)} |", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.export.ladder", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--format", default="gguf")
    parser.add_argument("--quant", default="ladder", help="or a list, such as Q3_K_M,Q4_K_M")
    parser.add_argument("--set", action="append", default=[], help="a key under serve or gates")
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="a new folder for its repository and its output"
    )
    options = parser.parse_args()
    if options.keep:
        if options.keep.exists():
            parser.error(f"{options.keep} exists; give --keep a new folder")
        options.keep.mkdir(parents=True)
    common = [options.model, *(f"--set={setting}" for setting in options.set)]
    ladder = [*common, f"--format={options.format}", f"--quant={options.quant}"]

    cache_dir().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="ladder-benchmark-", dir=cache_dir()) as folder:
        work, steal = Path(folder, "machine"), Steal()
        if not Path(options.model).is_dir():
            snapshot_download(options.model, allow_patterns="*.safetensors")
        # Planning also reads the libraries once, so that no timed command pays for that.
        plans = [each["plan"] for each in Machine(work).report("plan", *ladder)[1]["artifacts"]]
        together, rungs = _ladder(work, ladder, options.keep)
        print("\n| Export | Seconds | Method | Alone | In the ladder |\n" + "|---" * 5 + "|")
        print(f"| The ladder | {together:.0f} | | | |", flush=True)
        cold = [_alone(work, common, plan["target"], rungs) for plan in plans]
    print(
        f"\nThe ladder of {len(cold)} rungs, of which it stored {len(rungs)}, took "
        f"{together / sum(cold):.2f}x the time of a cold export of each."
    )
    if len(cold) > 4:
        print(
            f"That is {together / sum(cold[:4]):.2f}x the cold exports of its first four rungs, "
            f"and {together / (4 * cold[0]):.2f}x four of its first."
        )
    print(f"`plan` expected {sum(plan['seconds'] for plan in plans)} s. Stolen CPU: {steal}.")


if __name__ == "__main__":
    main()
