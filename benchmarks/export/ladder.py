"""Times one export of a ladder beside a cold export of each of its rungs.

The ladder should take less than half as long as they do together, and give the same files.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.export.commands import Machine, Steal
from modelkiln.stages.cache import cache_dir

MODEL = "ibm-granite/granite-4.0-350m"
_RUNG_KEYS = ("format", "quant", "variant", "group_size", "ratio")
# A rung that fails a gate has taken its time too.
_GATE_FAILED = 1


def _export(work: Path, *arguments: object) -> tuple[float, dict[str, dict]]:
    seconds, report = Machine(work).report("export", *arguments, allowed=_GATE_FAILED)
    if errors := [made["error"] for made in report["artifacts"] if made["error"]]:
        sys.exit("\n".join(errors))
    return seconds, {made["variant"]: made for made in report["artifacts"]}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.export.ladder", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--format", default="gguf")
    parser.add_argument("--quant", default="ladder", help="or a list, such as Q3_K_M,Q4_K_M")
    parser.add_argument("--set", action="append", default=[], help="a key under serve or gates")
    options = parser.parse_args()
    common = [options.model, *(f"--set={setting}" for setting in options.set)]
    ladder = [*common, f"--format={options.format}", f"--quant={options.quant}"]

    cache_dir().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="ladder-benchmark-", dir=cache_dir()) as folder:
        work, steal, total = Path(folder, "machine"), Steal(), 0.0
        if not Path(options.model).is_dir():
            snapshot_download(options.model, allow_patterns="*.safetensors")
        # Planning also reads the libraries once, so that no timed command pays for that.
        plans = [each["plan"] for each in Machine(work).report("plan", *ladder)[1]["artifacts"]]
        together, rungs = _export(work, *ladder)
        print("\n| Export | Seconds | Method | Stored | The ladder's bytes |\n" + "|---" * 5 + "|")
        print(f"| The ladder | {together:.0f} | | | |", flush=True)
        for plan in plans:
            keys = {key: value for key, value in plan["target"].items() if key in _RUNG_KEYS}
            seconds, made = _export(work, *common, f"--set=targets={json.dumps([keys])}")
            ((variant, alone),), total = made.items(), total + seconds
            method = (alone["quantization"] or {}).get("method", "")
            answers = alone["path"], alone["digest"] == rungs[variant]["digest"]
            cells = [variant, f"{seconds:.0f}", method, *("yes" if a else "no" for a in answers)]
            print(f"| {' | '.join(cells)} |", flush=True)
    print(
        f"\nThe ladder took {together / total:.2f}x the time of {len(plans)} cold exports. `plan` "
        f"expected {sum(plan['seconds'] for plan in plans)} s for it. Stolen CPU: {steal}."
    )


if __name__ == "__main__":
    main()
