"""What an export takes from the cache, and what it must not."""

import os
import shutil
import sys
import uuid

import pytest

import modelkiln
from modelkiln.common.progress import SILENT
from modelkiln.gates import reuse
from modelkiln.stages.cache import cache_dir, cached_folder, keys, pruning
from modelkiln.stages.run import start_run
from modelkiln_serve.configs.llama_server import PRESETS_FILE
from tests.support.tiny import edit_weights
from tests.support.verdicts import NO_BEHAVIOUR, Recorder, cli, cli_json, snapshot

GATES = [
    f"gate {name}" for name in ("behaviour", "quality", "smoke", "tasks", "tensors", "tokenizer")
]


@pytest.fixture(scope="module")
def exported(tiny_source, tmp_path_factory):
    """A source of this module's own, so that damaging its entries disturbs no other test."""
    folder = tmp_path_factory.mktemp("exported")
    source = shutil.copytree(tiny_source, folder / f"m{uuid.uuid4().hex[:8]}")
    (source / "README.md").write_text(source.name)
    assert export(source, folder / "models").reused == []
    return source


def export(source, out, quant="Q8_0", **options):
    return modelkiln.export(source, quant=quant, effort="fast", out=out, **options).artifacts[0]


def weights_of(artifact):
    return {
        f.name: f.read_bytes() for f in artifact.path.iterdir() if f.suffix in (".gguf", ".bin")
    }


@pytest.mark.slow
def test_nothing_changed_runs_nothing_and_changes_nothing(exported):
    root = exported.parent / "models"
    before = snapshot(root)
    (root / PRESETS_FILE).unlink()
    progress = Recorder()
    assert export(exported, root, progress=progress).reused == [*GATES, "weights"]
    assert progress.stages == {"Reading", "Fetching", "Gate"}
    assert snapshot(root) == before


@pytest.mark.slow
def test_a_damaged_artifact_is_replaced(exported, tmp_path):
    made = export(exported, tmp_path)
    good = weights_of(made)
    next(made.path.glob("*.gguf")).write_bytes(bytes(len(*good.values())))
    assert weights_of(export(exported, tmp_path)) == good


@pytest.mark.slow
def test_a_second_variant_reuses_the_conversion_and_the_reference(exported, tmp_path):
    progress = Recorder()
    assert export(exported, tmp_path, "Q5_0", progress=progress).reused == ["conversion"]
    assert not {"Checking", "Scoring", "Converting"} & progress.stages


@pytest.mark.parametrize("quant", ["Q8_0", "int4"])
@pytest.mark.slow
def test_the_same_inputs_give_the_same_bytes(quant, exported, tmp_path):
    first = export(exported, tmp_path / "first", quant, defer_smoke=True)
    options = {"defer_smoke": True, "reuse": False, "settings": NO_BEHAVIOUR}
    again = export(exported, tmp_path / "again", quant, **options)
    assert again.reused == []
    assert weights_of(again) == weights_of(first) != {}


@pytest.mark.slow
def test_one_changed_weight_reuses_nothing(exported, tmp_path):
    source = shutil.copytree(exported, tmp_path / exported.name)
    edit_weights(source, lambda tensors: tensors["model.norm.weight"][:1].add_(0.25))
    assert export(source, tmp_path / "models", defer_smoke=True).reused == []


@pytest.mark.slow
def test_a_damaged_entry_is_made_again(exported, tmp_path):
    good = weights_of(export(exported, tmp_path / "good"))
    for file in cache_dir().glob(f"weights/*/files/{exported.name}-Q8_0.gguf"):
        data = bytearray(file.read_bytes())
        data[-100] ^= 1
        file.write_bytes(data)
    made = export(exported, tmp_path / "again")
    assert made.reused == ["conversion", *GATES]
    assert weights_of(made) == good


@pytest.mark.slow
def test_gates_run_again_for_another_runtime_device_or_limit(exported, tmp_path, monkeypatch):
    def reused(**settings):
        return export(exported, tmp_path, defer_smoke=True, settings=settings).reused

    reused()
    assert reused() == ["gate tensors", "gate tokenizer", "weights"]
    assert reused(**{"gates.strict": True}) == ["weights"]
    for name, other in (("machine", lambda: "another"), ("installed", lambda *_: "a new build")):
        with monkeypatch.context() as patch:
            patch.setattr(reuse, name, other)
            assert reused() == ["weights"]


@pytest.mark.slow
def test_the_users_own_server_is_always_tried(exported, tmp_path):
    (mark := tmp_path / "works").touch()
    serve = "-m modelkiln serve {repository} --port {port}"
    command = ["sh", "-c", f"test -e {mark} && exec {sys.executable} {serve}"]
    settings = NO_BEHAVIOUR | {"gates.server_command": command}
    assert export(exported, tmp_path / "a", settings=settings).verified
    mark.unlink()
    with pytest.raises(modelkiln.GateError, match="smoke"):
        export(exported, tmp_path / "a", settings=settings)


def test_a_key_follows_a_files_bytes_and_not_its_place(tmp_path):
    for name, text in (("a", "one"), ("b", "one"), ("c", "two")):
        (tmp_path / name).write_text(text)
    a, b, c = (keys.key_of({"text": tmp_path / name}) for name in "abc")
    assert a == b != c


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MODELKILN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def entry(kind, key, size=10**6):
    return cached_folder(kind, key, lambda folder: (folder / "file").write_bytes(bytes(size)))


@pytest.mark.parametrize(
    "damage",
    [
        lambda e: (e / "file").unlink(),
        lambda e: (e / ".digests").unlink(),
        lambda e: (e / ".digests").write_bytes((e / ".digests").read_bytes()[:65] + b"{}"),
        lambda e: shutil.copytree(entry("weights", "other", 5), e, dirs_exist_ok=True),
    ],
)
def test_no_kind_of_damage_passes(damage, own_cache):
    damage(entry("weights", "key", 1))
    assert (entry("weights", "key", 2) / "file").stat().st_size == 2


def test_the_cache_command_shows_and_prunes(own_cache):
    old, new, toolchain = (
        entry(*e) for e in (("gates", "a"), ("weights", "b"), ("transformers", "c"))
    )
    (users := own_cache / "notes" / "mine").mkdir(parents=True)
    code, report = cli_json("cache")
    assert (code, list(report["cache"]["kinds"])) == (0, ["gates", "transformers", "weights"])
    assert modelkiln.cache(prune=True, older_than=1).cache["freed_bytes"] == 0
    assert "Removed 1 entries" in cli("cache", "--prune", "--max-size", " 1.5mb").stdout
    assert (old.exists(), new.exists()) == (False, True)
    modelkiln.cache(prune=True)
    assert (new.exists(), toolchain.exists()) == (False, True)
    modelkiln.cache(prune=True, toolchains=True)
    assert (toolchain.exists(), users.exists()) == (False, True)
    for arguments in (["--max-size", "1GB"], ["--prune", "--max-size", "big"]):
        assert cli("cache", *arguments).returncode == 2


def test_what_a_running_command_uses_is_not_pruned(own_cache):
    with start_run(SILENT) as run:
        used = run.stage("weights", 1, lambda folder: (folder / "file").write_text("result")).folder
        modelkiln.cache(prune=True)
        assert used.exists() and run.folder.exists()
    modelkiln.cache(prune=True)
    assert not used.exists()


def test_no_reuse_leaves_an_entry_to_the_command_that_reads_it(own_cache):
    def result(run, text):
        return run.stage("weights", 1, lambda f: (f / "file").write_text(text)).folder / "file"

    with start_run(SILENT) as reader:
        old = result(reader, "old")
        os.utime(old.with_name(".digests"), (0, 0))
        with pruning.trimmed_afterwards(), start_run(SILENT, reuse=False) as again:
            assert result(again, "new").read_text() == "new"
        assert old.read_text() == "old"
    with pruning.trimmed_afterwards(), start_run(SILENT) as later:
        assert result(later, "never").read_text() == "new"
    assert not old.exists()


def test_a_prune_that_cannot_write_says_so(own_cache):
    kept = entry("weights", "a")
    # Root may write anywhere, but cannot open a folder as the lock.
    kept.with_name("a.lock").unlink(missing_ok=True)
    kept.with_name("a.lock").mkdir()
    done = cli("cache", "--prune")
    assert done.returncode == 3 and "cannot remove" in done.stderr


def test_a_long_run_outlives_any_number_of_later_failures(own_cache):
    with start_run(SILENT) as run:
        for number in range(205):
            (failed := own_cache / "runs" / f"9999-{number:03}").mkdir()
            (failed / ".started").touch()
        with start_run(SILENT):
            assert run.folder.exists()
        assert not (own_cache / "runs" / "9999-000").exists()


def test_an_export_trims_the_cache_even_when_it_fails(own_cache, tmp_path, monkeypatch):
    old, new = entry("weights", "a"), entry("weights", "b")
    monkeypatch.setenv("MODELKILN_CACHE_SIZE", "1.5MB")
    with pytest.raises(modelkiln.InputError, match="no config"):
        modelkiln.export(own_cache, out=tmp_path / "models")
    assert (old.exists(), new.exists()) == (False, True)


def test_old_results_give_way_on_a_full_disk(own_cache):
    old, new = entry("weights", "a"), entry("weights", "b")
    pruning.make_room(10**6)
    assert old.exists()
    pruning.make_room(2**60)
    assert not old.exists() and not new.exists()
