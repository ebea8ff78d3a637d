"""The method, the depth and the resources follow from the recipe and the model's shapes."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

import modelkiln
from modelkiln.flow.method import choose_method
from modelkiln.flow.plan import Plan
from modelkiln.flow.resources import check_resources, expected_time
from modelkiln.formats import BACKENDS
from modelkiln.recipe.loading import load_recipe
from modelkiln.recipe.model import Target
from modelkiln.source.describe_model import describe_model
from modelkiln.source.resolve import open_source
from modelkiln.source.spec import Compute
from modelkiln.source.stages import scored_depth
from modelkiln.stages.run import start_run
from modelkiln_serve.engines import memory
from modelkiln_serve.model.settings import ServeOptions
from tests.support.tiny import TOKENIZER_FILES, smol_file

SLOW_CPU = Compute(flops=1e11, cpu_flops=1e11)
GPU = Compute("cuda", 24 * 10**9, True, 1e14, 1e11)
QWEN3 = {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128}
QWEN3_8B = QWEN3 | {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36}
QWEN3_8B |= {"num_key_value_heads": 8}
QWEN3_30B = QWEN3 | {"hidden_size": 2048, "num_hidden_layers": 48, "num_key_value_heads": 4}
QWEN3_30B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
RAGGED = {"hidden_size": 4128, "intermediate_size": 12320, "head_dim": 130}


def chosen(slowness=1, is_decoder=True, width=2048, **keys):
    info = SimpleNamespace(is_decoder=is_decoder, shape=SimpleNamespace(hidden=width))
    target = Target.model_validate(keys)
    bits = BACKENDS[target.format].quants.get(target.quant, 0)
    best_stock = "imatrix" if target.format == "gguf" else "nncf"
    seconds = {"solver": slowness, "imatrix": slowness / 8, "stock": 0}
    method = choose_method(
        target, info, bits, best_stock, lambda name, tokens: seconds[name] * tokens
    )
    return method.stock, method.solver, method.tokens


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"quant": "int4"}, ("stock", "if_far", 8192)),
        ({"quant": "Q4_K_M"}, ("stock", "if_far", 8192)),
        ({"quant": "Q4_K_M", "calibration": {"tokens": 512}}, ("stock", "if_far", 512)),
        ({"quant": "Q4_K_M", "width": 3072}, ("stock", "if_far", 12288)),
        ({"quant": "Q4_K_M", "width": 5120}, ("stock", "if_far", 16384)),
        ({"quant": "Q4_K_M", "width": 4096, "effort": "best"}, ("stock", "always", 65536)),
        ({"quant": "IQ3_M"}, ("stock", "if_far", 8192)),
        ({"quant": "IQ3_XXS"}, ("imatrix", "if_far", 8192)),
        ({"quant": "Q8_0"}, ("stock", "never", 0)),
        ({"quant": "int4", "effort": "fast"}, ("stock", "never", 0)),
        ({"quant": "int4", "effort": "best"}, ("stock", "always", 32768)),
        ({"quant": "int4", "awq": True}, ("nncf", "never", 32768)),
        ({"quant": "Q4_0", "imatrix": True}, ("imatrix", "never", 32768)),
        ({"quant": "Q4_0", "imatrix": "own.gguf"}, ("imatrix", "never", 0)),
        ({"quant": "IQ3_M", "is_decoder": False}, ("stock", "never", 0)),
    ],
)
def test_the_method_is_the_same_on_a_fast_and_a_slow_machine(keys, expected):
    assert chosen(1e-6, **keys) == chosen(1e6, **keys) == expected


@pytest.mark.parametrize(
    ("quant", "most", "expected"),
    [
        ("Q4_0", "3h", ("stock", "if_far", 8192)),
        ("Q4_0", "40 min", ("stock", "if_far", 2048)),
        ("Q4_0", 600, ("imatrix", "never", 4096)),
        ("int4", "10m", ("stock", "never", 0)),
    ],
)
def test_only_the_users_bound_on_time_shortens_it(quant, most, expected):
    assert chosen(quant=quant, calibration={"max_time": most}) == expected


def test_a_bound_that_cannot_be_kept_or_read_is_refused():
    with pytest.raises(modelkiln.InputError, match=r"at least 2 min here.*max_time"):
        chosen(quant="IQ2_XS", calibration={"max_time": "5s"})
    with pytest.raises(ValueError, match="such as 90s"):
        chosen(calibration={"max_time": "soon"})


@pytest.fixture
def plan_of(tiny_source, tmp_path):
    """Plans the export of a model that exists only as its config."""
    from transformers import AutoConfig

    recipe = load_recipe(str(tiny_source))
    with start_run(modelkiln.Progress()) as run, open_source(recipe, run) as opened:
        source = replace(opened, tensors=None)

    def plan(family, config, quant, compute=SLOW_CPU):
        AutoConfig.for_model(family, **config).save_pretrained(tmp_path)
        for name in TOKENIZER_FILES:
            (tmp_path / name).write_bytes(smol_file(name).read_bytes())
        info, target = describe_model(tmp_path, False), Target(quant=quant)
        target = BACKENDS[target.format].resolve_defaults(target, info)
        return Plan("large", source, info, [target], {}, 1, compute), target

    return plan


def test_a_large_mixture_is_calibrated_in_the_memory_of_its_artifact(plan_of):
    plan, target = plan_of("qwen3_moe", QWEN3_30B, "Q4_K_M")
    assert plan.info.parameters > 30e9 and plan.method(target).name == "solver"
    assert plan.least_memory(target) < 24e9
    shallow, _ = plan_of("qwen3_moe", QWEN3_30B | {"num_hidden_layers": 4}, "Q4_K_M")
    assert plan.compute_memory(target) == shallow.compute_memory(target)


@pytest.mark.parametrize("quant", ["int4", "Q4_K_M"])
def test_an_8b_default_needs_little_disk_beside_its_conversion(quant, plan_of):
    plan, _ = plan_of("qwen3", QWEN3_8B, quant)
    assert plan.checkpoint_bytes < plan.peak_disk_bytes < 30e9


def test_a_stand_in_is_unquantized_where_that_fits_and_never_the_files_own_weights(
    plan_of, monkeypatch
):
    plan, _ = plan_of("qwen3", QWEN3_8B, "Q4_K_M")
    ragged, _ = plan_of("qwen3", QWEN3_8B | RAGGED, "Q6_K")

    def stand_in(gigabytes, quant, plan=plan):
        monkeypatch.setattr(memory, "host_memory", lambda: gigabytes * 10**9)
        target = Target(quant=quant)
        choice = plan.stand_in(BACKENDS[target.format].resolve_defaults(target, plan.info))
        return choice and ("8 bits" if choice.is_quantized else "unquantized")

    assert {stand_in(32, q) for q in ("Q4_K_M", "Q8_0", "int8", "BF16")} == {"unquantized"}
    roomy = plan.cache_bytes(plan.targets)
    assert [stand_in(16, q) for q in ("Q4_K_M", "Q6_K", "int4")] == ["8 bits"] * 3
    assert plan.cache_bytes(plan.targets) > roomy
    assert {stand_in(16, q) for q in ("Q8_0", "int8", "BF16")} == {None}
    # With these rows, llama.cpp writes Q6_K in the types of Q8_0.
    assert (stand_in(16, "Q4_0", ragged), stand_in(16, "Q6_K", ragged)) == ("8 bits", None)
    assert stand_in(8, "Q4_K_M") is None


def test_less_effort_is_no_remedy_for_too_little_memory_to_serve(plan_of, tmp_path):
    plan, target = plan_of("qwen3", QWEN3_8B | {"num_hidden_layers": 1, "hidden_size": 256}, "Q4_0")
    target = target.model_copy(update={"serve": ServeOptions(memory=10**8)})
    with pytest.raises(modelkiln.MachineError, match="will not fit") as refusal:
        check_resources(replace(plan, targets=[target]), tmp_path, deferred=True)
    assert "--effort" not in str(refusal.value)


def test_the_time_is_said_with_a_way_to_shorten_it_and_a_gpu_counts(plan_of, tmp_path):
    plan, target = plan_of("qwen3", QWEN3_8B, "int4")
    assert "--effort fast" in expected_time(plan)
    on_gpu = replace(plan, compute=GPU)
    assert on_gpu.calibration_cost(target).seconds < plan.calibration_cost(target).seconds / 10
    small_gpu = replace(plan, compute=GPU._replace(memory_bytes=10**9))
    with pytest.raises(modelkiln.MachineError, match="use --compute cpu"):
        check_resources(small_gpu, tmp_path, deferred=True)


@pytest.mark.parametrize("layers", [6, 62])
def test_a_sliding_window_is_crossed_at_any_size(layers, plan_of):
    config = {"hidden_size": 5376, "intermediate_size": 21504, "sliding_window": 1024}
    plan, _ = plan_of("gemma3_text", config | {"num_hidden_layers": layers}, "Q4_K_M")
    assert scored_depth(plan.info, None) == 2048


def test_a_device_that_is_absent_or_unknown_is_refused(tiny_source):
    with pytest.raises(modelkiln.InputError, match="--compute takes auto, cpu"):
        modelkiln.plan(tiny_source, compute="tpu")
    with pytest.raises(modelkiln.MachineError, match="finds no such device"):
        modelkiln.plan(tiny_source, compute="xpu")
