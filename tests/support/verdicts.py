"""Running verbs in tests, and getting at one gate's result."""

import json
import subprocess
import sys
from contextlib import contextmanager

import modelkiln
from modelkiln.gates.table import GATES
from modelkiln.recipe.loading import Overrides, load_recipe
from modelkiln.source.fetch import fetch_source
from modelkiln.source.resolve import open_source
from modelkiln.stages.run import start_run

STATIC_GATES = [name for name, gate in GATES.items() if not gate.serves and not gate.export_only]
# For a test of something else, since the gates that judge whole replies are slow.
NO_BEHAVIOUR = {"gates.skip": ["behaviour", "tasks"]}
COMMAND = [sys.executable, "-m", "modelkiln"]


def outcome(verb, *arguments, **options):
    """The report, whether or not a gate failed."""
    try:
        return verb(*arguments, **options)
    except modelkiln.GateError as error:
        return error.report


def gate_of(report, name, artifact=0):
    return next(gate for gate in report.artifacts[artifact].gates if gate.gate == name)


def verdict(path, gate, source=None, settings=None, **options):
    """One gate of `validate`, with the others switched off."""
    skip = {"gates.skip": [name for name in STATIC_GATES if name != gate]}
    report = outcome(
        modelkiln.validate, path, source=source, settings=skip | (settings or {}), **options
    )
    return gate_of(report, gate)


def assert_fails(result, *phrases):
    assert result.status == "failed", result
    for phrase in phrases:
        assert phrase in result.message, result.message


def statuses(report, artifact=0):
    return {gate.gate: gate.status for gate in report.artifacts[artifact].gates}


class Recorder(modelkiln.Progress):
    def __init__(self):
        self.stages, self.notes = set(), []

    def stage(self, label):
        self.stages.add(label.split()[0])
        return super().stage(label)

    def note(self, text):
        self.notes.append(text)


class Counting(Recorder):
    def __init__(self):
        super().__init__()
        self.labels = []

    def stage(self, label):
        self.labels.append(label)
        return super().stage(label)

    def count(self, start):
        return sum(label.startswith(start) for label in self.labels)


def cli(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def cli_json(*arguments, **options):
    done = cli(*arguments, "--json", **options)
    assert "Traceback" not in done.stderr
    return done.returncode, json.loads(done.stdout)


def snapshot(root):
    """Every visible file's bytes."""
    files = (file for file in root.rglob("*") if file.is_file())
    return {
        str(file.relative_to(root)): file.read_bytes()
        for file in files
        if not any(part.startswith(".") for part in file.relative_to(root).parts)
    }


def converted(source, quant="Q8_0", **settings):
    """The report of an export with only the quick gates, for a test of what it takes in."""
    settings = {"gates.skip": ["behaviour", "tasks", "quality"]} | settings
    options = {"quant": quant, "effort": "fast", "out": source.parent / "models"}
    return modelkiln.export(source, settings=settings, defer_smoke=True, **options)


@contextmanager
def normalised(source, **settings):
    """The checkpoint as the converters would get it."""
    recipe = load_recipe(str(source), Overrides(settings=settings))
    with start_run(modelkiln.Progress()) as run, open_source(recipe, run) as opened:
        yield fetch_source(opened, run)
