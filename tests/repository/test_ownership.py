"""Nothing but its owner's `keep` deletes a version, and the user's files stay with theirs."""

import os
import shutil

import pytest

import modelkiln
from modelkiln.repository.artifact import Artifact
from modelkiln_serve.catalog import discover, find_entries, manifest_of
from modelkiln_serve.model.manifest import GateResult
from modelkiln_serve.model.settings import Serving
from modelkiln_serve.worker.pinning import pinned
from tests.support.artifacts import GGUF, add_artifact, contents
from tests.support.verdicts import NO_BEHAVIOUR, cli

NAME, PLACE = "acme/bot:Q4_K_M", "acme/bot/Q4_K_M"
DEFERRED = [GateResult(gate="smoke", status="deferred", message="later")]


@pytest.fixture
def root(tmp_path):
    return tmp_path / "models"


@pytest.fixture(params=[modelkiln.pull, modelkiln.publish], ids=["pull", "publish"])
def arrive(request, root, tmp_path):
    def send(seed, keep=None, **changes):
        recipe = {} if keep is None else {"keep": keep}
        made = add_artifact(tmp_path / "elsewhere", seed=seed, recipe=recipe, **changes)
        return request.param(made.folder, root).artifacts[0]

    return send


def versions(root):
    return [made.digest for made in modelkiln.list_artifacts(root, versions=True).artifacts]


def append(file, text="Approved by QA\n"):
    file.write_text((file.read_text() if file.exists() else "") + text)


def test_what_arrives_never_lowers_keep(arrive, root):
    digests = [arrive(1, keep=3).digest, arrive(1, keep=0).digest]
    digests += [arrive(seed, keep).digest for seed, keep in ((2, 0), (3, None), (4, 1))]
    assert versions(root) == digests[:0:-1]
    assert [old.digest for old in arrive(5, keep=0).deleted] == digests[:1]


def test_the_owners_keep_stands_against_a_higher_one(arrive, root):
    first, second, third = (arrive(seed, keep=5).digest for seed in (1, 2, 3))
    assert f"Deleted version {first[7:19]}" in cli("keep", root, NAME, 1).stdout
    fourth = arrive(4, keep=5)
    assert versions(root) == [fourth.digest, third]
    assert f"Deleted version {second[7:19]}" in fourth.in_words()[-1]
    assert modelkiln.keep(root, NAME).artifacts[0].keep == 1
    with pytest.raises(modelkiln.InputError, match="0 or more"):
        modelkiln.keep(root, NAME, -1)


def test_new_settings_alone_name_what_they_push_out(arrive):
    first = arrive(1).digest
    arrive(2)
    made = arrive(2, serving=Serving(context=256, parallel=1))
    assert made.replaced[0].restore and [old.digest for old in made.deleted] == [first]


def test_a_lost_record_of_keep_costs_no_version(root):
    digests = [
        add_artifact(root, seed=seed, recipe=recipe).manifest.digest
        for seed, recipe in enumerate([{"keep": 3}, {}, {}])
    ]
    next(root.rglob("@keep.json")).write_text("{")
    assert not add_artifact(root, seed=9).deleted
    assert versions(root)[1:] == digests[::-1]


def test_a_damaged_version_neither_pushes_out_a_whole_one_nor_is_promised_back(root):
    whole = add_artifact(root, seed=1).manifest.digest
    add_artifact(root, seed=2).model_path.write_bytes(b"cut")
    assert not modelkiln.keep(root, NAME, 0).artifacts[0].deleted
    made = add_artifact(root, seed=3, recipe={"keep": 1})
    assert not made.replaced.restore and "too damaged" in made.replaced.in_words()
    assert modelkiln.rollback(root, NAME, to=2).artifacts[0].digest == whole


@pytest.mark.parametrize("file", ["NOTES.txt", "README.md", "scores.json", "Modelfile"])
def test_the_users_files_travel_with_their_version(file, arrive, root):
    arrive(1)
    arrive(2)
    append(root / PLACE / file)
    before = contents(root)
    assert modelkiln.list_artifacts(root).artifacts[0].verified
    assert arrive(3).replaced[0].restore
    modelkiln.rollback(root, NAME)
    assert contents(root) == before


def test_the_users_files_are_named_when_their_version_goes(root):
    append(add_artifact(root, seed=1).folder / "NOTES.txt")
    add_artifact(root, seed=2)
    assert "with your NOTES.txt" in add_artifact(root, seed=3).deleted[0].in_words()


def test_the_same_model_again_mends_its_files_and_loses_no_edit(arrive, root, tmp_path):
    arrive(1)
    for file in ("NOTES.txt", "README.md", "Modelfile"):
        append(root / PLACE / file, f"Mine: {file}")
    (root / PLACE / GGUF).write_bytes(b"cut")
    made = arrive(1)
    assert len(versions(root)) == 1 and not Artifact.open(root / PLACE).changes()
    assert (root / PLACE / "NOTES.txt").read_text() == "Mine: NOTES.txt"
    (saved,) = (root / PLACE / ".edited").glob("Modelfile.*")
    assert saved.read_text().endswith("Mine: Modelfile") and str(saved) in "".join(made.lines)
    if made.published:
        assert modelkiln.pull(root, tmp_path / "downstream").ok
    card = next(root.glob(f"{PLACE}/.edited/README.md.*"), root / PLACE / "README.md")
    assert card.read_text().endswith("Mine: README.md")
    assert (card.name == "README.md") != bool(made.published)


def test_a_json_file_of_the_users_stops_no_engine_unless_it_would_read_it(repository_copy):
    folder = repository_copy / "tiny/int8"
    (folder / "scores.json").write_text("{}")
    spec = discover(folder)[0]
    assert pinned(spec, None)[0].digest == Artifact.open(folder).manifest.digest
    (folder / "chat_template.json").write_text("{}")
    assert Artifact.open(folder).damage() == ["chat_template.json is not in the manifest"]
    with pytest.raises(modelkiln.GateError, match="not those that were proven"):
        pinned(spec, None)


def served(root):
    return [manifest_of(entry).digest for entry in find_entries(root)]


def test_a_deferred_export_waits_aside_and_pushes_out_nothing_proven(root):
    first, second = (add_artifact(root, seed=seed).manifest.digest for seed in (1, 2))
    before = contents(root)
    overtaken, waiting = (
        add_artifact(root, seed=seed, gates=DEFERRED).manifest.digest for seed in (3, 4)
    )
    assert contents(root) == before and served(root) == [second]
    assert versions(root) == [second, waiting, overtaken, first]
    assert modelkiln.rollback(root, NAME).artifacts[0].digest == first
    assert modelkiln.rollback(root, NAME, to=2).artifacts[0].waiting and served(root) == [first]
    assert modelkiln.remove(root, NAME, waiting=True).artifacts[0].deleted[0].digest == overtaken
    with pytest.raises(modelkiln.InputError, match="no export"):
        modelkiln.remove(root, NAME, waiting=True)


@pytest.mark.slow
def test_smoke_lets_a_waiting_export_in_only_when_it_passes(tiny_source, repository_copy):
    root, folder = repository_copy, repository_copy / "tiny/Q8_0"
    modelkiln.keep(root, "tiny:Q8_0", 4)
    append(folder / "NOTES.txt")
    before = contents(root)
    options = {"quant": "Q8_0", "effort": "fast", "out": root, "defer_smoke": True}
    settings = NO_BEHAVIOUR | {"serve.context": 256}
    (made,) = modelkiln.export(tiny_source, settings=settings, **options).artifacts
    assert made.waiting and "keep" not in Artifact.open(made.path).manifest.recipe
    append(made.path / "README.md")
    append(made.path / "TODO.txt")

    with pytest.raises(modelkiln.GateError, match="fit"):
        modelkiln.smoke(folder, settings={"serve.memory": "1MB", "gates.skip": ["quality"]})
    assert contents(root) == before

    (proven,) = modelkiln.smoke(root, name="tiny:Q8_0").artifacts
    assert proven.path == folder and proven.replaced[0].restore
    assert discover(root, name="tiny:Q8_0")[0].serving.context == 256
    assert (folder / "README.md").read_text().endswith("Approved by QA\n")
    assert modelkiln.keep(root, "tiny:Q8_0").artifacts[0].keep == 4
    modelkiln.rollback(root, "tiny:Q8_0")
    assert contents(root) == before


def test_smoke_reports_an_edited_config_and_leaves_the_model_in_service(repository_copy):
    append(repository_copy / "tiny/Q8_0/Modelfile", "SYSTEM Be brief.\n")
    before = contents(repository_copy)
    with pytest.raises(modelkiln.GateError, match="Modelfile has"):
        modelkiln.smoke(repository_copy / "tiny/Q8_0")
    assert contents(repository_copy) == before


def test_damage_to_the_current_version_does_not_reach_a_kept_one(arrive, root):
    first = arrive(1, files={"mmproj.gguf": b"shared"}).digest
    arrive(2, files={"mmproj.gguf": b"shared"})
    os.truncate(root / PLACE / "mmproj.gguf", 1)
    assert modelkiln.rollback(root, NAME).artifacts[0].digest == first


def test_repair_separates_versions_that_are_linked(root):
    for seed in (1, 2):
        add_artifact(root, seed=seed)
    (kept := next((root / ".modelkiln").rglob("LICENSE"))).unlink()
    kept.hardlink_to(root / PLACE / "LICENSE")
    modelkiln.repair(root)
    assert kept.stat().st_nlink == 1 and kept.read_bytes() == b"Terms\n"


def test_removing_what_is_left_of_a_variant_spares_other_files_in_its_place(root):
    for seed in (1, 2):
        add_artifact(root, seed=seed)
    shutil.rmtree(root / PLACE)
    (root / PLACE).mkdir()
    append(root / PLACE / "thesis.txt")
    modelkiln.remove(root, NAME)
    assert (root / PLACE / "thesis.txt").is_file() and not versions(root)
