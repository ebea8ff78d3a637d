"""`recommend`: the ranking as a pure function, and the command on real GGUF headers."""

import shlex
from itertools import permutations

import pytest

import modelkiln
from modelkiln.repository.ranking import best_variant, outdated
from modelkiln.repository.variants import Variant
from modelkiln_serve.catalog import find_entries, resolve
from modelkiln_serve.model.manifest import ContextLimit, GateResult, SourceRecord
from modelkiln_serve.model.settings import ServeOptions, Serving
from tests.support.artifacts import add_artifact
from tests.support.rungs import measured
from tests.support.verdicts import cli, cli_json


def row(label, size, kl, recovery=1.0, text="built-in", **known):
    return Variant.of_gates(label, measured(kl, recovery, text=text), bytes=size, **known)


@pytest.mark.parametrize(
    ("best", "other", "why"),
    [
        (row("A", 1, 0.02), row("B", 2, 0.05), "further from the source than A (KL 0.05 against"),
        (row("A", 1, 0.02, 0.93), row("B", 2, 0.05, 1.02), "further from the source"),
        (row("A", 1, 0.05, 0.98), row("B", 2, 0.02, 0.7), "70% (65 to 75%), clearly under A's"),
        (row("A", 2, 0.05), row("B", 1, 0.02, text="own"), "scored on different texts"),
        (row("A", 2, None, None), row("B", 1, 0.3), "no measurement tells them apart"),
        (
            Variant(label="A", result="", bytes=1, cosine=0.999),
            Variant(label="B", result="", bytes=2, cosine=0.9),
            "cosine 0.9000 against 0.9990",
        ),
    ],
    ids=["kl", "noisy recovery", "clear loss", "other text", "unmeasured", "encoder"],
)
def test_the_ranking_and_its_reason(best, other, why):
    for order in permutations([best, other]):
        chosen, reasons = best_variant(order)
        assert chosen is best and list(reasons) == ["B"] and why in reasons["B"]


def test_one_kl_on_another_text_does_not_undo_the_ranking_of_the_rest():
    rows = [row("A", 4, 0.02), row("B", 5, 0.05), row("C", 3, 0.001, text="own")]
    assert {best_variant(order)[0].label for order in permutations(rows)} == {"A"}


def test_an_earlier_training_loses_however_close_it_is_to_its_own_source():
    new, twin = (row(label, 1, 0.1, source_identity="b") for label in ("new", "twin"))
    reasons = outdated([new, row("old", 2, 0.001, source_identity="a"), twin])
    assert list(reasons) == ["old"] and "earlier source than new" in reasons["old"]


def test_a_hub_commit_is_one_source_whatever_a_release_takes_its_fingerprint_from():
    def identities(**keys):
        return {SourceRecord(fingerprint=digest, **keys).identity for digest in "ab"}

    assert len(identities(model="m", commit="c")) == 1
    assert len(identities(folder="m")) == len(identities(commit="c", adapter="lora")) == 2


@pytest.fixture
def add(tiny_repository, tmp_path):
    """Adds a variant whose GGUF has a real header, and is so many MB longer."""
    gguf = (tiny_repository / "tiny/Q8_0/tiny-Q8_0.gguf").read_bytes()

    def add(variant, megabytes, gates, **changes):
        files = {f"bot-{variant}.gguf": gguf + bytes(megabytes * 10**6)}
        changes = {"serving": Serving(context=256, parallel=4), "gates": gates} | changes
        return add_artifact(tmp_path / "models", variant, files=files, **changes).folder

    return add


@pytest.fixture
def ladder(add, tmp_path):
    add("Q3_K_M", 0, measured(0.2, 0.9))
    add("Q4_K_M", 2, measured(0.05, 0.95))
    add("Q8_0", 6, measured(0.001, 1.0))
    return tmp_path / "models"


def needs(ladder, **asked):
    report = modelkiln.recommend(ladder, memory="64GB", **asked)
    return {variant.label: variant.one_request_bytes for variant in report.variants}


def test_it_takes_the_best_that_fits_to_the_byte(ladder):
    assert modelkiln.recommend(ladder).artifacts[0].variant == "Q8_0"
    budget = needs(ladder)["Q4_K_M"]
    code, report = cli_json("recommend", ladder, "--memory", budget)
    assert (code, report["artifacts"][0]["variant"]) == (0, "Q4_K_M")
    reasons = report["recommendation"]["passed_over"]
    assert "over the budget" in reasons["acme/bot:Q8_0"] and "KL 0.2" in reasons["acme/bot:Q3_K_M"]
    assert modelkiln.recommend(ladder, memory=budget - 1).artifacts[0].variant == "Q3_K_M"
    assert modelkiln.recommend(ladder, memory=budget, context=512).artifacts[0].variant == "Q3_K_M"


def test_its_command_serves_within_the_budget(ladder):
    budget = needs(ladder, context=512)["Q8_0"] + 10**6
    report = modelkiln.recommend(ladder, memory=budget, context=512)
    _, _, _, *flags = shlex.split(report.artifacts[0].commands["modelkiln"])
    settings = dict(flag.removeprefix("serve.").split("=") for flag in flags[1::2])
    assert settings["context"] == "512" and 1 < int(settings["parallel"]) < 4
    (entry,) = find_entries(report.artifacts[0].path)
    served = resolve(entry, ServeOptions(**settings), None)
    assert served.memory_bytes == report.recommendation.memory_bytes <= budget


def test_its_memory_is_what_the_fit_gate_recorded(tiny_repository):
    report = modelkiln.recommend(tiny_repository, memory="64GB")
    recorded = {made.variant: made.figures("fit")["total_bytes"] for made in report.artifacts}
    assert {variant.label: variant.memory_bytes for variant in report.variants} == recorded


def test_what_is_not_proven_is_never_chosen(ladder, add):
    add("Q6_K", 1, [*measured(0, 1.0)[:2], GateResult(gate="smoke", status="deferred", message="")])
    add("Q5_K_M", 1, [*measured(0, 1.0), GateResult(gate="config", status="failed", message="no")])
    (ladder / "acme/bot/Q8_0/bot-Q8_0.gguf").write_bytes(b"cut")
    done = cli("recommend", ladder, "--memory", "8GB")
    assert done.returncode == 0 and "Ship acme/bot:Q4_K_M." in done.stdout
    for why in ("Q6_K: it is not proven yet", "Q5_K_M: it failed config", "Q8_0: it failed layout"):
        assert why in done.stdout
    with pytest.raises(modelkiln.GateError, match="not proven yet"):
        modelkiln.recommend(ladder / "acme/bot/Q6_K")


def test_a_device_that_is_not_here_counts_only_for_a_given_budget(ladder, add):
    add("Q8_0", 6, measured(0.001, 1.0), device="GPU.7")
    assert (
        "give --memory" in modelkiln.recommend(ladder).recommendation.passed_over["acme/bot:Q8_0"]
    )
    assert "On GPU.7" in modelkiln.recommend(ladder, memory="8GB").recommendation.reason


def test_only_the_gpus_side_of_a_split_counts_against_its_budget(add):
    whole = add(
        "Q8_0", 20, measured(0.001, 1.0), device="GPU", serving=Serving(context=256, parallel=1)
    )
    budget = modelkiln.recommend(whole, memory="8GB").recommendation.memory_bytes - 1
    split = Serving(context=256, parallel=1, gpu_layers=1)
    add("Q6_K", 20, measured(0.01, 1.0), device="GPU", serving=split)
    report = modelkiln.recommend(whole.parent, memory=budget)
    assert (
        report.artifacts[0].variant == "Q6_K" and "The host needs" in report.recommendation.reason
    )


def test_when_nothing_fits_it_says_what_would(ladder):
    with pytest.raises(
        modelkiln.MachineError, match=r"Q3_K_M: one request .* --context 4"
    ) as error:
        modelkiln.recommend(ladder, memory=needs(ladder, context=512)["Q3_K_M"] - 1, context=512)
    assert not error.value.report.artifacts and len(error.value.report.variants) == 3


def test_a_context_at_which_it_would_be_wrong_is_refused(ladder, add):
    add("Q8_0", 6, measured(0.001, 1.0), context_limit=ContextLimit(tokens=256, reason="a window"))
    reasons = modelkiln.recommend(ladder, context=512).recommendation.passed_over
    assert reasons["acme/bot:Q8_0"] == "its context is at most 256 tokens, since a window"
    with pytest.raises(modelkiln.InputError, match="at most 512 tokens, since the model was"):
        modelkiln.recommend(ladder, context=1024)


def test_several_models_and_bad_input_are_refused_by_name(ladder, add):
    add("Q8_0", 0, measured(0, 1.0), name="other")
    assert modelkiln.recommend(ladder / "acme/bot").artifacts[0].served_name == "acme/bot:Q8_0"
    for path, asked, why in (
        (ladder, {}, "holds 2 models; give the folder of one: .*acme/bot, .*other"),
        (ladder / "other", {"memory": "8"}, "write it like"),
        (ladder / "other", {"context": 0}, "context"),
        (ladder / ".modelkiln", {}, "holds no artifact"),
    ):
        with pytest.raises(modelkiln.InputError, match=why):
            modelkiln.recommend(path, **asked)
