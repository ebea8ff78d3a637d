"""python -m benchmarks.families [FAMILY ...]: the sweep behind the table in docs/models.md.

Each result is a file in --folder, so it resumes, and several of these can run at once. A family
that is named is built and exported again.
"""

import argparse
import json
import shutil
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock, Timeout

import modelkiln
from benchmarks.families import bare, table
from modelkiln.stages.transformers_versions import NEWEST

QUANTS = {"gguf": "Q8_0", "openvino": "int8"}


def list_families(folder):
    """Each family's formats and the transformers that builds it; and how many none can."""
    if not (file := folder / "families.json").exists():
        families = {}
        for release in (NEWEST, version("transformers")):
            printed = bare.python(release, "-m", "benchmarks.families.listing").stdout
            listed = json.loads(printed.splitlines()[-1])
            for format in QUANTS:
                for name in listed[format]:
                    entry = families.setdefault(name, {"formats": {}, "transformers": None})
                    entry["formats"][format] = True
                    if name in listed["buildable"]:
                        entry["transformers"] = release
            if release == NEWEST:
                others = len(listed["others"])
        file.write_text(json.dumps([dict(sorted(families.items())), others]))
    return json.loads(file.read_text())


def build(folder, families):
    with FileLock(folder / "building.lock"):
        for release in {entry["transformers"] for entry in families.values()} - {None}:
            names = [name for name, entry in families.items() if entry["transformers"] == release]
            tried = {path.stem for path in (folder / "sources").iterdir()}
            if names := [name for name in names if name not in tried]:
                done = bare.python(
                    release, "-m", "tests.support.families", folder / "sources", *names
                )
                for line in done.stdout.splitlines():
                    ((name, error),) = json.loads(line).items()
                    (folder / "sources" / f"{name}.error").write_text(error)


def export(source, format, release):
    started, stage, warnings = time.monotonic(), "refused", []
    with tempfile.TemporaryDirectory() as temporary:
        # llama.cpp treats a model differently by its name.
        copy = shutil.copytree(source, Path(temporary) / "tiny")
        options = {"quant": QUANTS[format], "out": Path(temporary) / "models"}
        try:
            release = modelkiln.plan(copy, **options).artifacts[0].plan["transformers"]
            stage = "stopped"
            gates = modelkiln.export(copy, **options).artifacts[0].gates
        except modelkiln.KilnError as error:
            reason = str(error).replace(str(copy), "it")
            result = {"outcome": stage, "reason": reason, "exit_code": error.exit_code}

        else:
            warnings = [warning for gate in gates for warning in gate.warnings]
            skipped = [gate.gate for gate in gates if gate.status != "passed"]
            kl = next(gate.figures["kl"] for gate in gates if gate.gate == "quality")
            result = {"outcome": "passed", "kl": kl, "warnings": warnings, "skipped": skipped}
    return result | {"transformers": release, "seconds": round(time.monotonic() - started)}


def ask_converters(folder):
    """What modelkiln did not pass counts against it if the converter alone can convert it."""
    for file in (folder / "results").glob("*.json"):
        result, (name, format) = json.loads(file.read_text()), file.stem.split(".")
        if result["outcome"] != "passed" and "converts" not in result:
            converts = bare.converts(format, folder / "sources" / name, result["transformers"])
            file.write_text(json.dumps(result | {"converts": converts}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--folder", type=Path, default=Path("build/families"))
    parser.add_argument("--format", choices=QUANTS)
    arguments = parser.parse_args()
    folder = arguments.folder.absolute()
    for part in ("sources", "results"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    families, others = list_families(folder)
    chosen = {name: families[name] for name in arguments.families} or families
    for name in arguments.families:
        shutil.rmtree(folder / "sources" / name, ignore_errors=True)
        (folder / "sources" / f"{name}.error").unlink(missing_ok=True)
    build(folder, chosen)
    for format in [arguments.format] if arguments.format else QUANTS:
        for name, entry in chosen.items():
            source, file = folder / "sources" / name, folder / "results" / f"{name}.{format}.json"
            if format not in entry["formats"] or not source.exists():
                continue

            try:
                with FileLock(file.with_suffix(".lock"), timeout=0):
                    if arguments.families or not file.exists():
                        result = export(source, format, entry["transformers"])
                        file.write_text(json.dumps(result))
                        print(name, format, result, flush=True)
            except Timeout:
                continue
    if not arguments.families and not arguments.format:
        ask_converters(folder)
        table.write(folder, families, others)


if __name__ == "__main__":
    main()
