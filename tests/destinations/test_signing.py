"""Signing with local keys. Keyless signing needs Sigstore's public services."""

import json
import subprocess
import sys

import pytest

from modelkiln.commands.publish import publish
from modelkiln.commands.pull import pull
from modelkiln.destinations.signing import Signer, Verifier
from modelkiln.flow.preflight import ExportOptions
from modelkiln.flow.release import sign_and_publish
from modelkiln.recipe.loading import load_recipe
from modelkiln.reports.describe import describe
from modelkiln.reports.report import Report
from modelkiln_serve.common.errors import GateError, InputError
from tests.support.artifacts import GGUF, add_artifact, contents


def test_a_signature_travels_and_is_checked(destination, models, pulled, make_keys):
    keys, strangers = make_keys(), make_keys("other")
    (add_artifact(models).folder / ".DS_Store").touch()
    add_artifact(models, "int4")
    publish(models, destination.url, signer=Signer(keys.private))
    again = publish(models, destination.url, signer=Signer(keys.private))
    assert [entry.plan["upload"] for entry in again.artifacts] == [[], []]
    with pytest.raises(GateError, match=r"not signed, as it is, by the key other\.pub"):
        pull(destination.url, pulled, verifier=Verifier(strangers.public))
    assert contents(pulled) == {}
    report = pull(destination.url, pulled, verifier=Verifier(keys.public))
    assert [entry.gates[-1].gate for entry in report.artifacts] == ["signature"] * 2
    assert contents(pulled) == contents(models)
    # An unsigned version must not inherit the old signature.
    add_artifact(models, seed=1)
    publish(models, destination.url)
    with pytest.raises(GateError, match=r"Q4_K_M at .* is not signed$"):
        pull(destination.url, pulled, verifier=Verifier(keys.public))


def test_the_model_signing_program_accepts_it(models, pulled, folder, make_keys):
    keys = make_keys()
    add_artifact(models)
    publish(models, folder.url, signer=Signer(keys.private))
    place = pull(folder.url, pulled).artifacts[0].path
    command = [sys.executable, "-m", "model_signing", "verify", "key", place]
    command += ["--signature", place / "model.sig", "--public_key", keys.public]
    assert subprocess.run(command).returncode == 0
    (place / GGUF).write_bytes(b"other")
    assert subprocess.run(command).returncode != 0


def test_rewritten_gate_results_break_the_signature(models, pulled, folder, make_keys):
    keys, file = make_keys(), add_artifact(models).folder / "modelkiln.json"
    publish(models, folder.url, signer=Signer(keys.private))
    manifest = json.loads(file.read_text())
    manifest["gates"][0]["device"] = "NPU"
    file.write_text(json.dumps(manifest))
    assert "signature was not checked" in pull(models, pulled).artifacts[0].lines[-1]
    with pytest.raises(GateError, match=r"modelkiln\.json"):
        pull(models, pulled, verifier=Verifier(keys.public))


@pytest.mark.parametrize("signature", [b"", b"{}", b"[]", b"\xff\xfe"])
def test_a_damaged_signature_is_a_failed_check(models, make_keys, signature):
    place = add_artifact(models).folder
    (place / "model.sig").write_bytes(signature)
    assert Verifier(make_keys().public).check(place).status == "failed"


def test_a_dry_run_signs_nothing(models, folder, make_keys):
    place = add_artifact(models).folder
    report = publish(models, folder.url, signer=Signer(make_keys().private), dry_run=True)
    assert "model.sig" in report.artifacts[0].plan["upload"]
    assert not (place / "model.sig").exists()


def test_a_locked_key_takes_its_password_from_the_environment(models, make_keys, monkeypatch):
    keys, place = make_keys(password=b"open sesame"), add_artifact(models).folder
    with pytest.raises(InputError, match="MODELKILN_SIGN_PASSWORD"):
        Signer(keys.private)
    monkeypatch.setenv("MODELKILN_SIGN_PASSWORD", "open sesame")
    Signer(keys.private).sign(place)
    assert Verifier(keys.public).check(place).status == "passed"


def test_wrong_keys_are_refused_and_never_shown(models, pulled, folder, make_keys, cli):
    keys = make_keys()
    add_artifact(models)
    with pytest.raises(InputError, match="cannot sign with"):
        Signer(keys.public)
    with pytest.raises(InputError, match="not a public key"):
        Verifier(keys.private)
    with pytest.raises(InputError, match="both --identity and --issuer"):
        Verifier(identity="someone")
    pasted = keys.private.read_text()
    said = cli("publish", models, folder.url, f"--sign-key={pasted}", exits=2).said
    assert pasted.splitlines()[1] not in said
    # As an unset CI variable gives it.
    assert "not a file" in cli("pull", models, pulled, "--public-key", "", exits=2).said


def test_an_export_does_not_sign_the_users_own_files(models, pulled, make_keys):
    keys, artifact = make_keys(), add_artifact(models)
    options = ExportOptions(models, signer=Signer(keys.private))
    arguments = load_recipe("a/b"), Report(artifacts=[describe(artifact)]), [], options
    (notes := artifact.folder / "NOTES.txt").write_text("ours")
    with pytest.raises(GateError, match=r"NOTES\.txt is not in the manifest"):
        sign_and_publish(*arguments)
    assert not (artifact.folder / "model.sig").exists()
    notes.rename(artifact.folder / ".NOTES.txt")
    sign_and_publish(*arguments)
    assert pull(models, pulled, verifier=Verifier(keys.public)).ok
