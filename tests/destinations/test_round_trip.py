"""What every destination must do alike."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from modelkiln.commands.publish import publish
from modelkiln.commands.pull import pull
from modelkiln.common import retry
from modelkiln.destinations.sending import check_destination
from modelkiln_serve.common.errors import GateError, InputError
from modelkiln_serve.model.manifest import GateResult
from tests.support.artifacts import GGUF, add_artifact, contents, flipped


def test_a_repository_comes_back_byte_for_byte_with_its_configs(destination, models, pulled):
    for variant in ("int4", "Q4_K_M", "Q8_0"):
        add_artifact(models, variant)
    report = publish(models, destination.url)
    assert all(entry.published[0].startswith(destination.url) for entry in report.artifacts)
    assert len(pull(destination.url, pulled).artifacts) == 3
    assert contents(pulled) == contents(models)
    assert {"config.json", "llama-server.ini"} <= contents(pulled).keys()


def test_names_in_any_alphabet_travel(destination, models, pulled):
    add_artifact(models, "Q4+é", name="bót+1", quant="Q4_0", files={"a b#%.txt": b"text"})
    publish(models, destination.url)
    pull(destination.url, pulled, variant="Q4+é")
    assert contents(pulled) == contents(models)


def test_one_variant_is_picked_on_either_side(destination, models, pulled):
    for variant in ("int4", "Q4_K_M", "Q8_0"):
        add_artifact(models, variant)
    publish(models, destination.url, variant="int4")
    publish(models, destination.url, variant="acme/bot:Q8_0")
    assert [a.variant for a in pull(destination.url, pulled, variant="Q8_0").artifacts] == ["Q8_0"]
    assert not (pulled / "acme/bot/int4").exists()
    with pytest.raises(InputError, match=r"no variant 'Q4_K_M'; it holds .*Q8_0.*int4"):
        pull(destination.url, pulled, variant="Q4_K_M")
    with pytest.raises(InputError, match="no variant 'int8'"):
        publish(models, destination.url, variant="int8")


def test_only_what_changed_moves(destination, models, pulled):
    created = add_artifact(models).manifest.created  # The card states it, to the minute.
    publish(models, destination.url)
    pull(destination.url, pulled)
    assert publish(models, destination.url).artifacts[0].plan["upload"] == []
    add_artifact(models, files={"Modelfile": b"FROM other"}, created=created)
    requests = destination.proxy.requests if destination.proxy else []
    requests.clear()
    plan = publish(models, destination.url).artifacts[0].plan
    assert plan["upload"] == ["Modelfile", "modelkiln.json"]
    assert not any(request.uploads_weights for request in requests)
    inode = (pulled / "acme/bot/Q4_K_M" / GGUF).stat().st_ino
    pull(destination.url, pulled)
    assert (pulled / "acme/bot/Q4_K_M" / GGUF).stat().st_ino == inode
    assert contents(pulled) == contents(models)


def test_shards_of_the_older_version_go(destination, models, pulled):
    first, second = (f"bot-Q4_K_M-0000{n}-of-00002.gguf" for n in (1, 2))
    add_artifact(models, entrypoint=first, files={second: 1000})
    publish(models, destination.url)
    add_artifact(models, seed=1)
    deleted = publish(models, destination.url).artifacts[0].plan["delete"]
    assert [path.lstrip("/") for path in deleted] == [first, second]
    assert publish(models, destination.url, dry_run=True).artifacts[0].plan["delete"] == []
    pull(destination.url, pulled)
    assert contents(pulled) == contents(models)


def test_a_dry_run_and_a_check_leave_nothing(destination, models, pulled, tmp_path):
    artifact = add_artifact(models)
    entry = publish(models, destination.url, dry_run=True).artifacts[0]
    assert set(entry.plan["upload"]) == set(contents(artifact.folder))
    assert entry.published == []
    assert not destination.proxy or not any(r.writes for r in destination.proxy.requests)
    check_destination(destination.url, coming=[artifact.manifest])
    with pytest.raises(InputError, match=r"does not exist|holds no artifact"):
        pull(destination.url, pulled)
    assert not pulled.exists() and not (tmp_path / "published").exists()


@pytest.mark.slow
def test_jobs_that_publish_at_once_all_arrive(destination, models, pulled, monkeypatch):
    monkeypatch.setattr(retry, "PAUSES", (0.01,) * 8)
    variants = ["int4", "Q4_K_M", "Q8_0", "Q4_0"]
    folders = [add_artifact(models, variant).folder for variant in variants]
    with ThreadPoolExecutor(len(folders)) as pool:
        list(pool.map(lambda folder: publish(folder, destination.url), folders))
    pull(destination.url, pulled)
    assert contents(pulled) == contents(models)
    if destination.kind == "s3":
        presets = destination.backend.Object("team/models/llama-server.ini").get()["Body"].read()
        assert presets == (models / "llama-server.ini").read_bytes()


def _flip(folder):
    (folder / GGUF).write_bytes(flipped((folder / GGUF).read_bytes()))


def _flip_and_relist(folder):
    _flip(folder)
    manifest = json.loads((folder / "modelkiln.json").read_text())
    next(f for f in manifest["files"] if f["path"] == GGUF)["sha256"] = "0" * 64
    (folder / "modelkiln.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_flip, f"{GGUF} has changed"),
        (_flip_and_relist, "belong to other files"),
        (lambda folder: (folder / "Modelfile").unlink(), "Modelfile is missing"),
        (lambda folder: (folder / "notes.txt").touch(), "notes.txt is not in the manifest"),
    ],
)
def test_changed_bytes_are_refused_before_any_request(remote, models, damage, message):
    add_artifact(models, "Q2_K")
    damage(add_artifact(models).folder)
    with pytest.raises(GateError, match=message) as raised:
        publish(models, remote.url)
    assert remote.proxy.requests == []
    assert [entry.published for entry in raised.value.report.artifacts] == [[], []]


@pytest.mark.parametrize("status", ["deferred", "failed", "skipped"])
def test_an_unproven_artifact_is_refused(folder, models, tmp_path, status):
    add_artifact(models, gates=[GateResult(gate="smoke", status=status, message="no NPU")])
    with pytest.raises(GateError, match=r"not proven.*modelkiln smoke"):
        publish(models, folder.url)
    assert not (tmp_path / "published").exists()


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("", "an address is"),
        ("a\nb", "on one line"),
        ("x" * 100_000, "1024 characters"),
        ("gs://bucket/models", "not an address that modelkiln knows"),
        ("hf://bot", "not a Hub repo"),
        ("hf://acme/a--b", "not a Hub repo"),
        ("hf://acme/bot?token=hunter2", "not a Hub repo"),
        ("oci://127.0.0.1/Acme/Bot", "lower case"),
        ("oci://127.0.0.1:99999/bot", "not a registry address"),
        ("oci://127.0.0.1/" + "a-" * 400 + "!", "not a registry address"),
        ("oci://ci:hunter2@127.0.0.1/bot", "holds credentials"),
        ("oci://127.0.0.1/bot@sha256:" + "0" * 64, "can only be pulled"),
        ("s3://key:hunter2/more@bucket/models", "holds credentials"),
        ("s3://Bucket/models", "not an S3 address"),
        ("s3://bucket/a/../b", "not an S3 address"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_address_is_explained_without_its_secret(address, message):
    with pytest.raises(InputError, match=message) as raised:
        check_destination(address)
    assert "hunter2" not in str(raised.value)
