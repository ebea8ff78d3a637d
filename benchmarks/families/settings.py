"""Changes each setting of the most used families in turn, and converts: exact, or refused by name?

Each result is a file in --folder, so it resumes, and several of these can run at once. It exits
with 1 if a setting is lost in silence, or is refused without its name.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from modelkiln import KilnError
from modelkiln.formats import BACKENDS
from modelkiln.gates.conversion import EXACT_KL
from tests.support.families import make_family
from tests.support.settings import changes_of, conversion_of, logprobs_of

FAMILIES = """
    llama qwen3 qwen2 mistral gemma3_text phi3 qwen3_moe gpt_oss granite mixtral gemma2 smollm3
    deepseek_v3 qwen3_5_text gemma4_text granitemoehybrid qwen2_moe glm4 olmo2 lfm2
""".split()  # noqa: SIM905
UNCHANGED = "unchanged"
# Changing the first is refused for the second, which llama.cpp derives from it and does not read.
_DERIVED = {"head_dim": "query_pre_attn_scalar"}
_FAULTS = ("silent", "unnamed")


def build(folder, family, changes, usual):
    """Builds the model, and gives its KL from the usual one. None if transformers cannot run it."""
    try:
        logprobs = logprobs_of(make_family(folder, family, **changes))
    except Exception:
        return None
    kl = torch.nn.functional.kl_div(usual, logprobs, reduction="batchmean", log_target=True)
    return float(kl) if kl.isfinite() else None


def outcome(source, format, name, changes, effect):
    found = conversion_of(source, format)
    if isinstance(found, KilnError) or found.problems:
        message = str(found) if isinstance(found, KilnError) else found.problems[0]
        keys = [name.partition("=")[0], _DERIVED.get(name, name)]
        # RoPE's keys act together: `beta_fast` needs YaRN, which a runtime may lack altogether.
        keys += [f"rope_parameters.{key}" for key in changes.get("rope_parameters", ())]
        is_named = any(key in message for key in keys)
        return {"outcome": "refused" if is_named else "unnamed", "message": message}
    # A conversion that passes, though it is about as far off as the setting moves the source.
    is_lost = effect > EXACT_KL and found.figures["kl"] > effect / 2
    return {"outcome": "silent" if is_lost else "exact", "figures": found.figures}


def sweep(family, formats, folder):
    with tempfile.TemporaryDirectory() as temporary:
        usual = logprobs_of(make_family(Path(temporary, "usual"), family))
    for name, changes in ({UNCHANGED: {}} | changes_of(family)).items():
        files = {format: folder / f"{family}.{name}.{format}.json" for format in formats}
        if all(file.exists() for file in files.values()):
            continue
        lock = FileLock(folder / f"{family}.{name}.{'-'.join(formats)}.lock", timeout=0)
        with suppress(Timeout), lock, tempfile.TemporaryDirectory() as temporary:
            # llama.cpp treats a model differently by its name.
            effect = build(source := Path(temporary, "tiny"), family, changes, usual)
            for format, file in files.items():
                if not file.exists():
                    applies = effect is not None and (effect > 0 or not changes)
                    result = outcome(source, format, name, changes, effect) if applies else {}
                    file.write_text(json.dumps(result | {"effect": effect}))
                    print(family, name, format, result.get("outcome", "-"), flush=True)


def report(folder):
    """Prints a row for each family and format, and returns the number of faults."""
    rows, totals = defaultdict(lambda: defaultdict(list)), Counter()
    for file in sorted(folder.glob("*.json")):
        family, name, format = file.stem.split(".")
        if kind := json.loads(file.read_text()).get("outcome"):
            rows[family, format][kind].append(name)
            totals[kind] += 1
    print("| Family | Format | Exact | Refused by name | Faults |\n" + "|---" * 5 + "|")
    for (family, format), row in rows.items():
        faults = [f"{name} ({kind})" for kind in _FAULTS for name in row[kind]]
        cells = family, format, len(row["exact"]), ", ".join(row["refused"]), ", ".join(faults)
        print(f"| {' | '.join(map(str, cells))} |")
    print(dict(totals))
    return sum(totals[kind] for kind in _FAULTS)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.families.settings", description=__doc__)
    parser.add_argument("families", nargs="*", default=FAMILIES)
    parser.add_argument("--folder", type=Path, default=Path("build/settings"))
    parser.add_argument("--format", choices=BACKENDS)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for family in arguments.families:
        sweep(family, [arguments.format] if arguments.format else list(BACKENDS), arguments.folder)
    sys.exit(bool(report(arguments.folder)))


if __name__ == "__main__":
    main()
