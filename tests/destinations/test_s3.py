"""boto3 against moto's S3 server."""

import json

import pytest

from modelkiln.commands.publish import publish
from modelkiln.commands.pull import pull
from modelkiln.commands.rollback import rollback
from modelkiln.destinations import bucket
from modelkiln.destinations.sending import check_destination
from modelkiln_serve.common.errors import GateError, InputError, MachineError
from tests.support.artifacts import GGUF, add_artifact, contents, flipped

pytestmark = pytest.mark.slow

PREFIX = "team/models/"
FOLDER = f"{PREFIX}acme/bot/Q4_K_M/"
KEPT = ".modelkiln/versions/acme/bot/Q4_K_M/"


def objects(s3):
    return {o.key.removeprefix(PREFIX): o.get()["Body"].read() for o in s3.backend.objects.all()}


def current(s3):
    return {path: data for path, data in objects(s3).items() if not path.startswith(KEPT)}


def downloads_weights(request):
    return request.method == "GET" and request.path.endswith(GGUF)


@pytest.mark.parametrize("versions", [1, 2])
def test_the_prefix_is_a_repository_and_the_manifest_arrives_last(s3, models, versions):
    for seed in range(versions):
        add_artifact(models, seed=seed)
        s3.proxy.requests.clear()
        publish(models, s3.url)
    assert current(s3) == contents(models)
    writes = [r.path for r in s3.proxy.requests if r.method == "PUT" and FOLDER in r.path]
    assert len(writes) > 2 and writes[-1].endswith("modelkiln.json")


def test_a_file_in_pieces_is_read_back_without_a_download(s3, models, pulled, monkeypatch):
    monkeypatch.setattr(bucket, "_PIECE_BYTES", 5 * 2**20)
    for seed in range(2):
        add_artifact(models, seed=seed, files={GGUF: 10 * 2**20 + seed})
        publish(models, s3.url)
    assert s3.backend.Object(FOLDER + GGUF).e_tag.endswith('-3"')
    assert not any(map(downloads_weights, s3.proxy.requests))
    pull(s3.url, pulled)
    assert contents(pulled) == contents(models)


def test_an_etag_of_another_kind_is_settled_by_the_bytes(s3, models):
    weights = (add_artifact(models).folder / GGUF).read_bytes()
    publish(models, s3.url)
    upload = s3.backend.Object(FOLDER + GGUF).initiate_multipart_upload()
    piece = {"PartNumber": 1, "ETag": upload.Part(1).upload(Body=weights)["ETag"]}
    upload.complete(MultipartUpload={"Parts": [piece]})
    assert publish(models, s3.url).artifacts[0].plan["upload"] == []
    assert len(list(filter(downloads_weights, s3.proxy.requests))) == 1


def test_a_changed_object_is_refused_by_pull_and_mended_by_publish(s3, models, pulled):
    weights = (add_artifact(models).folder / GGUF).read_bytes()
    publish(models, s3.url)
    s3.backend.put_object(Key=FOLDER + GGUF, Body=flipped(weights))
    with pytest.raises(GateError, match="SHA-256 differs"):
        pull(s3.url, pulled)
    assert publish(models, s3.url).artifacts[0].plan["upload"] == [GGUF]
    assert objects(s3) == contents(models)


def test_hand_written_entries_and_other_objects_survive(s3, models):
    theirs = {"name": "old/llm", "base_path": "old/llm"}
    config = {"model_config_list": [], "mediapipe_config_list": [theirs]}
    s3.backend.put_object(Key=f"{PREFIX}config.json", Body=json.dumps(config))
    s3.backend.put_object(Key=f"{PREFIX}old/llm/graph.pbtxt", Body=b"theirs")
    add_artifact(models, "int4")
    publish(models, s3.url)
    held = objects(s3)
    names = [entry["name"] for entry in json.loads(held["config.json"])["mediapipe_config_list"]]
    assert names == ["old/llm", "acme/bot"] and held["old/llm/graph.pbtxt"] == b"theirs"


def test_a_place_that_holds_something_else_is_refused(s3, models, tmp_path):
    publish(add_artifact(models, "int4").folder, s3.url)
    s3.backend.put_object(Key=FOLDER + "thesis.pdf", Body=b"only copy")
    before = objects(s3)
    with pytest.raises(InputError, match=r"holds thesis\.pdf and is not an artifact"):
        publish(add_artifact(models).folder, s3.url)
    with pytest.raises(InputError, match="inside one another"):
        publish(add_artifact(tmp_path / "other", "bot", name="acme").folder, s3.url)
    assert objects(s3) == before


def test_another_tools_files_are_refused_even_under_our_names(s3, models):
    s3.backend.put_object(Key=FOLDER + GGUF, Body=b"only copy")
    with pytest.raises(InputError, match=f"holds {GGUF} and is not an artifact"):
        publish(add_artifact(models).folder, s3.url)


def test_a_first_upload_that_was_cut_is_finished_by_the_next(s3, models):
    add_artifact(models)
    s3.proxy.fail(403, lambda request: request.uploads_weights)
    with pytest.raises(MachineError):
        publish(models, s3.url)
    publish(models, s3.url)
    assert objects(s3) == contents(models)


def test_every_replaced_version_is_pulled_by_its_digest(s3, models, tmp_path):
    versions = []
    for seed in range(3):
        made = add_artifact(models, seed=seed, recipe={"keep": 0})
        versions.append((made.manifest.digest, contents(models)))
        publish(models, s3.url)
    for number, (digest, files) in enumerate(versions):
        address = (s3.url, f"{s3.url}/acme/bot/Q4_K_M")[number % 2]
        pull(address, tmp_path / str(number), variant="acme/bot:Q4_K_M", digest=digest)
        assert contents(tmp_path / str(number)) == files
    with pytest.raises(GateError, match="does not hold"):
        pull(s3.url, tmp_path / "none", digest="sha256:" + "0" * 64)
    for path, data in objects(s3).items():
        (tmp_path / "synced" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "synced" / path).write_bytes(data)
    assert rollback(tmp_path / "synced", "acme/bot:Q4_K_M").artifacts[0].digest == versions[1][0]


def test_the_owners_files_and_edits_outlive_a_publish(s3, models):
    for note in (b"first", b"second"):
        add_artifact(models, files={"Modelfile": note})
        publish(models, s3.url)
    assert current(s3) == objects(s3)  # The same model again is no new version.
    s3.backend.put_object(Key=FOLDER + "NOTES.txt", Body=b"ours")
    s3.backend.put_object(Key=FOLDER + "README.md", Body=b"edited")
    assert publish(models, s3.url).artifacts[0].plan["delete"] == []
    add_artifact(models, seed=1)
    publish(models, s3.url)
    assert objects(s3)[f"{KEPT}@1/README.md"] == b"edited"
    assert current(s3) == contents(models) | {"acme/bot/Q4_K_M/NOTES.txt": b"ours"}


def test_an_edit_that_a_publish_replaces_is_named(s3, models):
    publish(add_artifact(models).folder, s3.url)
    s3.backend.put_object(Key=FOLDER + "README.md", Body=b"edited")
    (made,) = publish(models, s3.url).artifacts
    assert f"The files that it replaced are kept in {s3.url}/{KEPT}@1" in made.lines
    assert objects(s3)[f"{KEPT}@1/README.md"] == b"edited"


def test_one_artifact_is_pulled_by_its_own_prefix(s3, models, pulled):
    add_artifact(models)
    publish(models, s3.url)
    pull(f"{s3.url}/acme/bot/Q4_K_M/", pulled)
    assert contents(pulled) == contents(models)


def test_bucket_credentials_and_write_access_are_checked(s3, monkeypatch):
    check_destination(s3.url)
    assert objects(s3) == {} and not list(s3.backend.multipart_uploads.all())
    with pytest.raises(InputError, match="bucket absent does not exist"):
        check_destination("s3://absent/models")
    s3.proxy.fail(403, lambda request: request.writes)
    with pytest.raises(MachineError, match=r"403.*AWS_ACCESS_KEY_ID"):
        check_destination(s3.url)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(MachineError, match=r"Unable to locate credentials.*AWS_PROFILE"):
        check_destination(s3.url)


def test_another_store_than_aws_gets_no_checksums_that_it_may_refuse(s3, models, monkeypatch):
    def has_checksum(request):
        return any("checksum" in name.lower() for name in request.headers) and request.writes

    monkeypatch.setattr(bucket, "_PIECE_BYTES", 5 * 2**20)
    add_artifact(models, files={GGUF: 6 * 2**20})
    s3.proxy.fail(403, has_checksum, times=1000)
    assert publish(models, s3.url).ok
