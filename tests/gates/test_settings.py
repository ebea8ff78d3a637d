"""A `--set` is honoured or refused, and the manifest says what really happened."""

import pytest

import modelkiln
from tests.support.verdicts import assert_fails, gate_of, outcome


@pytest.mark.slow
def test_skipping_quality_on_a_deferred_artifact_is_recorded_and_can_be_made_up(
    tiny_source, tmp_path
):
    modelkiln.export(tiny_source, quant="Q8_0", out=tmp_path, defer_smoke=True)
    skipped = modelkiln.smoke(tmp_path, settings={"gates.skip": ["quality", "behaviour", "tasks"]})
    assert gate_of(skipped, "quality").message == "switched off by --set gates.skip"
    later = modelkiln.smoke(tmp_path)
    assert [gate_of(later, name).status for name in ("quality", "behaviour")] == ["passed"] * 2
    assert not list(tmp_path.rglob("*.npz"))


@pytest.mark.slow
def test_a_limit_is_held_against_a_proven_artifact(repository_copy):
    folder, tight = repository_copy / "tiny" / "Q8_0", {"gates.max_kl": 1e-7}
    for verb in modelkiln.validate, modelkiln.smoke:
        assert_fails(gate_of(outcome(verb, folder, settings=tight), "quality"), "limit of 1e-07")
    hidden = modelkiln.smoke(folder, settings={"gates.skip": ["quality", "behaviour", "tasks"]})
    assert "failed when it last ran" in gate_of(hidden, "quality").warnings[0]
    assert gate_of(hidden, "behaviour").status == "passed"


@pytest.mark.parametrize("verb", [modelkiln.validate, modelkiln.smoke])
@pytest.mark.parametrize("key", ["gates.max_kl", "gates.max_loop_rate", "gates.text"])
def test_a_setting_that_no_gate_could_use_is_refused(verb, key, planted):
    with pytest.raises(modelkiln.InputError, match=key):
        verb(planted(), settings={key: "0.5"})


@pytest.mark.slow
def test_a_gate_that_could_not_run_leaves_it_unproven_unless_it_is_switched_off(
    tiny_source, tmp_path
):
    settings = {"serve.context": 64, "gates.server_command": ["own-server", "{port}"]}
    modelkiln.export(tiny_source, quant="Q8_0", out=tmp_path, defer_smoke=True, settings=settings)
    report = outcome(modelkiln.smoke, tmp_path)
    assert_fails(gate_of(report, "smoke"), "could not run", "--set gates.server_command")
    settings = {"gates.server_command": []}
    report = outcome(modelkiln.smoke, tmp_path, settings=settings)
    assert_fails(gate_of(report, "behaviour"), "could not run", "serve.context", "gates.skip")
    assert not report.artifacts[0].verified
    settings |= {"gates.skip": ["behaviour", "tasks"]}
    assert modelkiln.smoke(tmp_path, settings=settings).artifacts[0].verified
    # As for one that an earlier release stored: what is proven needs no gate that cannot run.
    assert modelkiln.smoke(tmp_path).artifacts[0].verified
