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
from modelkiln.quantize.activation_rounding import rounding_losses
from modelkiln.quantize.feedback import ErrorFeedback, shrunk
from modelkiln.quantize.gptq import GptqQuantizer, quantize_together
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
def test_matrices_in_a_batch_come_out_as_each_does_alone(kind, hessian):
    codec = LAYOUTS[kind][0]
    work = [(hessian, usual_weights()), (hessian.flip(0, 1), usual_weights().flip(0))]
    together = quantize_together([(GptqQuantizer(h, [codec]), w) for h, w in work], codec)
    for (own, weights), batched in zip(work, together, strict=True):
        alone = loss(solved(own, weights, codec).dequantized() - weights, own)
        assert loss(batched.dequantized() - weights, own).isclose(alone, rtol=0.02)


def test_the_factors_that_pass_errors_on_also_invert_the_hessian(hessian):
    order = torch.randperm(COLUMNS, generator=torch.Generator().manual_seed(5))
    found = ErrorFeedback(hessian, order, 96).solve(usual_weights() @ hessian)
    assert torch.allclose(found, usual_weights(), atol=1e-3)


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
