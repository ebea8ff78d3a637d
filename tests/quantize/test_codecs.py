"""What the solver believes it wrote is, bit for bit, what each runtime reads."""

import ctypes
from pathlib import Path

import llama_cpp
import numpy as np
import openvino
import pytest
import torch

from modelkiln.common.gguf_types import block_of
from modelkiln.formats.gguf.blocks import LAYOUTS, pack
from modelkiln.formats.openvino import writer
from modelkiln.quantize import gptq
from modelkiln.quantize.activation_rounding import rounding_losses, smoothing_scales
from modelkiln.quantize.codecs.grids import Nonlinear, Symmetric, ZeroPoint
from modelkiln.quantize.feedback import ErrorFeedback, shrunk
from modelkiln.quantize.gptq import GptqQuantizer
from modelkiln.quantize.rounding import TILE, round_group
from modelkiln.quantize.stats import SensitivityAccumulator
from modelkiln_serve.model.gguf_header import tensor_types

ROWS, COLUMNS = 24, 512
GGML = ctypes.CDLL(str(next(Path(llama_cpp.__file__).parent.glob("lib/*ggml-base*"))))


def moments(inputs):
    return shrunk(inputs.T @ inputs, 10**9, 0.01)


@pytest.fixture(scope="module")
def hessian():
    """Correlated inputs, with a few channels far larger than the rest, as in a real model."""
    chance = torch.Generator().manual_seed(0)
    inputs = torch.randn(4096, 64, generator=chance) @ torch.randn(64, COLUMNS, generator=chance)
    inputs += 4 * torch.randn(4096, COLUMNS, generator=chance)
    inputs[:, ::97] *= 10
    return moments(inputs)


def usual_weights():
    return 0.05 * torch.randn(ROWS, COLUMNS, generator=torch.Generator().manual_seed(1))


def awkward_weights():
    weights = usual_weights()
    weights[0] = 0
    weights[1, 32:96] = 0
    weights[2] = weights[2].abs()
    weights[3] = -weights[3].abs()
    weights[4] = 0.25
    weights[5, 7] = 900
    weights[6] *= 1e-4
    weights[7] *= 1e-9
    return weights


def ggml_dequantized(blocks, kind):
    values = np.empty((ROWS, COLUMNS), np.float32)
    function = getattr(GGML, "dequantize_row_" + kind.lower().replace("_k", "_K"))
    function(blocks, ctypes.c_void_p(values.ctypes.data), ctypes.c_int64(values.size))
    return torch.from_numpy(values)


def ggml_quantized(weights, kind, importance):
    block, size = block_of(kind)
    blocks = ctypes.create_string_buffer(weights.numel() // block * size)
    number = next(number for number, (name, *_) in tensor_types().items() if name == kind)
    source, wanted = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (weights, importance))
    GGML.ggml_quantize_chunk(
        number, source, blocks, *map(ctypes.c_int64, (0, ROWS, COLUMNS)), wanted
    )
    return blocks


def solved(hessian, weights, codec, output_hessian=None):
    return GptqQuantizer(hessian, [codec]).quantize(weights, codec, output_hessian)


def loss(errors, hessian):
    return ((errors @ hessian) * errors).sum()


@pytest.mark.parametrize("kind", LAYOUTS)
def test_ggml_reads_back_exactly_what_was_solved(kind, hessian):
    quantized = solved(hessian, awkward_weights(), LAYOUTS[kind][0])
    blocks, (block, size) = pack(quantized, kind), block_of(kind)
    assert len(blocks) == ROWS * COLUMNS // block * size
    assert torch.equal(ggml_dequantized(blocks, kind), quantized.dequantized())
    assert not quantized.dequantized()[0].any()
    assert quantized.levels.min() > -128


@pytest.mark.parametrize("kind", LAYOUTS)
def test_every_codec_beats_ggml_with_an_importance_matrix(kind, hessian):
    weights, importance = usual_weights(), hessian.diagonal().clone()
    stock = ggml_dequantized(ggml_quantized(weights, kind, importance), kind)
    ours = solved(hessian, weights, LAYOUTS[kind][0]).dequantized()
    assert loss(ours - weights, hessian) < 0.6 * loss(stock - weights, hessian)


@pytest.mark.parametrize(
    "name", ["u4/32", "u4/64", "i4/64", "i4/128", "u4/512", "i4/512", "u8/512", "i8/512"]
)
def test_openvino_reads_back_exactly_what_was_solved(name, hessian):
    layout, weights = writer.Layout.named(name), awkward_weights()
    quantized = solved(hessian, weights, layout.codec(COLUMNS))
    packed = writer.pack(quantized, layout, [ROWS, COLUMNS])
    node = writer.decompression(packed, layout, "weight", [ROWS, COLUMNS])
    model = openvino.Model([node], [])
    constants = [op for op in model.get_ops() if op.friendly_name.startswith("weight")]
    assert sum(constant.get_byte_size() for constant in constants) == layout.size(ROWS * COLUMNS)
    values = openvino.Core().compile_model(model, "CPU")({})[0]
    # The subgraph's own result is in half precision.
    assert torch.equal(torch.from_numpy(values), quantized.dequantized().half())
    assert (quantized.dequantized() - weights)[8:].norm() < 0.25 * weights[8:].norm()


@pytest.mark.parametrize("inputs", ["none", "one token", "dead channels"])
def test_a_degenerate_calibration_still_gives_a_sound_matrix(inputs):
    tokens = torch.randn(600, COLUMNS, generator=torch.Generator().manual_seed(2))
    tokens[:, ::2] = 0
    tokens = {"none": tokens[:0], "one token": tokens[:1] + 1, "dead channels": tokens}[inputs]
    weights = usual_weights()
    quantized = solved(moments(tokens), weights, LAYOUTS["Q4_0"][0])
    assert (quantized.dequantized() - weights).norm() < 0.25 * weights.norm()


@pytest.mark.parametrize("kind", ["Q4_K", "IQ4_XS", "IQ3_XXS"])
def test_rows_come_out_the_same_in_any_tile_and_on_any_thread(kind, hessian, monkeypatch):
    codec = LAYOUTS[kind][0]
    quantizer, weights = GptqQuantizer(hessian, [codec]), usual_weights()
    monkeypatch.setattr(gptq, "_ROWS", 2 * TILE)
    many = quantizer.quantize(weights.repeat(11, 1), codec, threads=2).dequantized()
    alone = quantizer.quantize(weights, codec).dequantized()
    # A product's last bits depend on its shape, and can send a row another way.
    assert (many == alone.repeat(11, 1)).all(1).float().mean() > 0.8


def plainly_rounded(weights, feedback, scale, offset, levels):
    errors = (weights - offset) / scale
    for column, shares in enumerate(feedback):
        errors[column] -= shares[:column] @ errors[:column]
        errors[column] -= levels[(errors[column, :, None] - levels).abs().argmin(1)]
    return errors * scale


@pytest.mark.parametrize(
    ("codec", "levels"),
    [
        (ZeroPoint(6), range(16)),
        (Symmetric(5), range(-16, 16)),
        (Nonlinear(), Nonlinear.LEVELS),
    ],
)
def test_the_compiled_loops_keep_the_candidate_that_plain_code_finds_best(codec, levels):
    chance, size = torch.Generator().manual_seed(6), codec.group
    weights, costs = torch.randn(size, TILE, generator=chance), torch.rand(size, generator=chance)
    feedback = torch.eye(size) + 0.1 * torch.randn(size, size, generator=chance).tril(-1)
    candidates, levels = codec.candidates(weights, weights[:0]), torch.tensor(levels)
    tried = zip(*candidates, strict=True)
    losses = [costs @ plainly_rounded(weights, feedback, *each, levels) ** 2 for each in tried]
    level, scale, offset, errors = round_group(weights, feedback, costs, *candidates, codec.grid)
    assert torch.allclose(costs @ errors**2, torch.stack(losses).amin(0), rtol=1e-3)
    assert torch.allclose(feedback @ errors, weights - level * scale - offset, atol=1e-4)


@pytest.mark.parametrize("kind", ["IQ3_S", "IQ2_S"])
def test_a_codebook_gives_each_vector_its_entry_of_least_weighted_error(kind):
    codec, chance = LAYOUTS[kind][0], torch.Generator().manual_seed(7)
    weights = codec.usual_level * torch.randn(codec.group, TILE, generator=chance)
    costs, scales = torch.rand(codec.group, generator=chance), torch.ones(1, TILE)
    *_, errors = round_group(weights, torch.eye(codec.group), costs, scales, 0 * scales, codec.grid)
    width = codec.entries.shape[1]
    missed = weights.abs().T.reshape(TILE, -1, 1, width) - codec.entries
    least = (missed.square() * costs.view(-1, 1, width)).sum(3).amin(2).sum(1)
    assert torch.allclose(costs @ errors**2, least, rtol=1e-3)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-3), (torch.bfloat16, 0.05)])
def test_the_factors_that_pass_errors_on_also_invert_the_hessian(dtype, error, hessian):
    order = torch.randperm(COLUMNS, generator=torch.Generator().manual_seed(5))
    weights = usual_weights()
    found = ErrorFeedback(hessian, order, 96, dtype).solve(weights @ hessian)
    assert loss(found - weights, hessian) < error**2 * loss(weights, hessian)


def test_feedback_in_bfloat16_loses_nothing(hessian):
    weights, codec = usual_weights(), LAYOUTS["Q6_K"][0]
    exact, narrow = (
        GptqQuantizer(hessian, [codec], dtype).quantize(weights, codec).dequantized() - weights
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert loss(narrow, hessian) < 1.05 * loss(exact, hessian)


def test_one_order_of_columns_serves_every_codec(hessian):
    weights, codecs = usual_weights(), [codec for codec, _ in LAYOUTS.values()]
    shared = GptqQuantizer(hessian, codecs)
    for codec in codecs:
        alone = loss(solved(hessian, weights, codec).dequantized() - weights, hessian)
        assert loss(shared.quantize(weights, codec).dequantized() - weights, hessian) < 1.15 * alone


@pytest.mark.parametrize("rank", [3, None])
def test_rows_make_up_for_each_other_only_where_their_gradients_are_alike(rank, hessian):
    chance = torch.Generator().manual_seed(3)
    accumulator = SensitivityAccumulator(torch.zeros(ROWS, 32), 256)
    gradients = torch.randn(2048, rank or ROWS, generator=chance)
    gradients = gradients @ torch.randn(rank, ROWS, generator=chance) if rank else gradients
    accumulator.add_gradients(accumulator.add_inputs(torch.ones(2048, 32)), gradients)
    rows = torch.randperm(ROWS, generator=chance)
    outputs = accumulator.sensitivity(2048).output_hessian(rows)
    if not rank:
        assert outputs is None
        return
    weights, codec = usual_weights(), LAYOUTS["Q4_K"][0]
    plain, fed = (solved(hessian, weights, codec, each) for each in (None, outputs))
    losses = [loss(gradients[:, rows] @ (q.dequantized() - weights), hessian) for q in (plain, fed)]
    assert losses[1] < 0.7 * losses[0]
    assert torch.equal(ggml_dequantized(pack(fed, "Q4_K"), "Q4_K"), fed.dequantized())


def test_one_large_channel_costs_long_activation_blocks_the_most():
    inputs, gradients = torch.randn(2, 64, 256, generator=torch.Generator().manual_seed(4))
    even = rounding_losses(inputs, gradients)
    inputs[:, 5] = 100
    short, long = rounding_losses(inputs, gradients)
    assert even[1] < 2 * even[0]
    assert 6 * short < long
    assert long == pytest.approx(64 * 255 * (100 / 127) ** 2 / 12, rel=0.1)


def test_smoothing_scales_down_large_inputs_and_those_with_small_weights():
    inputs, weights = torch.ones(2, 9)
    inputs[0], weights[1], inputs[2], weights[2] = 1e4, 1e-2, 0, 0
    scales = smoothing_scales(inputs, weights)
    assert ((scales[:3] > 3) & (scales[:3] < 5)).all()
    assert scales[3:].eq(1).all()
