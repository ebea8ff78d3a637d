"""An interrupted calibration goes on from where it was, to the same result."""

import pytest

from modelkiln.common.progress import SILENT
from modelkiln.quantize import steps
from modelkiln.quantize.inputs import Calibration, SolverOutput, WeightFiles
from modelkiln.quantize.sensitivity import SensitivityPass
from modelkiln.stages.cache.pruning import results
from modelkiln.stages.run import start_run
from modelkiln_serve.common.errors import InputError, MachineError
from tests.quantize.test_families import CALIBRATION, solve, writer_for
from tests.support.sources import spec_of


def counted(monkeypatch, owner, name, interrupt_at=None):
    calls, real = [], getattr(owner, name)

    def stand_in(*arguments):
        calls.append(name)
        if len(calls) == interrupt_at:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(owner, name, stand_in)
    return calls


@pytest.mark.slow
def test_solving_resumes_to_the_same_bytes(tiny_source, tmp_path, monkeypatch):
    writer = writer_for("Q4_0", tiny_source, tmp_path)
    sites = (SensitivityPass, "_collect_layer"), (type(writer), "write")
    with monkeypatch.context() as patch:
        counts = [counted(patch, *site) for site in sites]
        solve(tiny_source, writer, tmp_path / "whole")
    expected = writer.output.read_bytes()
    for site, count in zip(sites, map(len, counts), strict=True):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            counted(patch, *site, interrupt_at=count - count // 4)
            solve(tiny_source, writer, tmp_path / site[1])
        with monkeypatch.context() as patch:
            calls = counted(patch, *site)
            solve(tiny_source, writer, tmp_path / site[1])
        assert 0 < len(calls) < count
        assert writer.output.read_bytes() == expected


@pytest.mark.slow
def test_a_mix_resumes_to_the_same_bytes(tiny_source, tmp_path, monkeypatch):
    writer = writer_for("auto", tiny_source, tmp_path, format="gguf", max_size="3.8MB")
    files = WeightFiles(writer.unquantized, writer.output, writer.target)
    calibration = Calibration(spec_of(tiny_source), CALIBRATION.tolist(), 0, tmp_path)

    def search(name, interrupt_at=None):
        (work := tmp_path / name).mkdir(exist_ok=True)
        with monkeypatch.context() as patch:
            layers = counted(patch, steps, "write_sequentially", interrupt_at)
            steps.solve_for_budget(calibration, SolverOutput(files, type(writer), work), None)
        return len(layers), writer.output.read_bytes()

    count, expected = search("whole")
    with pytest.raises(KeyboardInterrupt):
        search("cut", interrupt_at=count)
    assert search("cut") == (1, expected)


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MODELKILN_CACHE", str(tmp_path))


@pytest.mark.parametrize(
    ("ending", "reuse", "kept"),
    [
        (KeyboardInterrupt, True, True),
        (MachineError, True, True),
        (KeyboardInterrupt, False, False),
        (InputError, True, False),
    ],
)
def test_work_outlives_only_an_interruption(own_cache, ending, reuse, kept):
    with pytest.raises(ending), start_run(SILENT) as run:
        (run.unfinished.folder("key") / "layer").touch()
        raise ending
    assert bool(results()) == (ending is not InputError)
    with start_run(SILENT, reuse) as run:
        assert (run.unfinished.folder("key") / "layer").exists() == kept
    assert not results()


def test_two_runs_neither_share_work_nor_wait_for_it(own_cache):
    with start_run(SILENT) as first:
        with start_run(SILENT) as second:
            assert first.unfinished.folder("key") != second.unfinished.folder("key")
        assert first.unfinished.folder("key").is_dir()
