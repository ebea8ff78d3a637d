"""`quant: auto` fills what `serve.memory` leaves beside the KV cache and working memory."""

import re

import pytest

import modelkiln
from modelkiln.common.devices import fit_here
from modelkiln.flow.memory_budget import check_smallest_mix, with_memory_budget
from modelkiln.recipe.model import Target
from tests.flow.test_ladder import plan_of
from tests.support.verdicts import gate_of


@pytest.fixture(scope="module")
def info(tiny_source):
    """Its KV cache is large beside its weights."""
    info = plan_of(tiny_source).info
    return info.model_copy(update={"shape": info.shape.model_copy(update={"max_context": 8192})})


def auto(info, format="gguf", max_size=None, **serve):
    target = Target(quant="auto", format=format, max_size=max_size, serve=serve)
    return with_memory_budget(target, info)


@pytest.mark.parametrize("format", ["gguf", "openvino"])
@pytest.mark.parametrize("serve", [{}, {"context": 8192, "parallel": 16}])
def test_the_weights_get_all_that_is_left(info, format, serve):
    target = auto(info, format, memory="1GB", **serve)
    fit = fit_here(format, "CPU", info.shape, target.max_size, target.serve)
    assert fit.fits and fit.context == serve.get("context", 4096)
    assert fit.estimate.total(fit.context, serve.get("parallel", 1)) > 0.997e9


def test_the_smaller_of_two_budgets_holds(info):
    assert auto(info, max_size="5MB", memory="1GB").max_size == 5 * 10**6
    assert auto(info, max_size="5GB", memory="1GB").max_size < 10**9


def test_too_little_memory_is_refused_with_a_figure_that_works(info):
    with pytest.raises(modelkiln.InputError, match=r"serve\.memory is 100\.0 MB") as refusal:
        auto(info, memory="100MB")
    least = auto(info, memory=re.search(r"memory: (\d+MB)", str(refusal.value))[1])
    with pytest.raises(modelkiln.InputError, match="smallest mix") as refusal:
        check_smallest_mix(least, info, 20 * 10**6)
    enough = auto(info, memory=re.search(r"memory: (\d+MB)", str(refusal.value))[1])
    assert 20 * 10**6 <= enough.max_size < 21 * 10**6
    with pytest.raises(modelkiln.InputError, match="nearest possible is max_size"):
        check_smallest_mix(auto(info, max_size="5MB", memory="1GB"), info, 20 * 10**6)


@pytest.mark.slow
def test_the_result_passes_fit(tiny_source, tmp_path):
    settings = {"serve.context": 512, "serve.parallel": 2}
    plan = plan_of(tiny_source, settings, quant="Q8_0")
    widest = plan.fit(plan.targets[0]).total_bytes
    settings |= {"serve.memory": widest, "targets.0.calibration.tokens": 256}
    settings["gates.skip"] = ["behaviour", "quality", "tasks", "tokenizer"]
    report = modelkiln.export(
        tiny_source, format="gguf", quant="auto", out=tmp_path, settings=settings
    )
    assert widest - 2 * 10**6 < gate_of(report, "fit").figures["total_bytes"] <= widest
    assert set(gate_of(report, "tensors").figures["types"]) > {"F32", "Q8_0"}
