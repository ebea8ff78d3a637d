"""No tensor is left on the CPU when torch computes elsewhere. No real GPU has run this."""

from functools import partial
from itertools import chain

import pytest
import torch

from modelkiln.formats.gguf.blocks import LAYOUTS
from modelkiln.quantize import gptq, solver
from modelkiln.quantize.hessian import LayerProblems
from modelkiln.quantize.importance import activation_sq_sums
from modelkiln.quantize.matching import Matrix, source_matrices
from modelkiln.quantize.matmul_hook import MatmulHook
from modelkiln.quantize.sensitivity import SensitivityPass
from modelkiln.quantize.solver import MatrixSolver, TensorType
from modelkiln.quantize.stats import stats_folder
from modelkiln.quantize.streams import LayerRun
from modelkiln.source import decoder_logprobs
from modelkiln.source.decoding import Completion, source_decoder
from modelkiln.source.model import SourceModel
from modelkiln_serve.engines.base import Sampling
from tests.support.other_device import DEVICE, other_device
from tests.support.sources import spec_of
from tests.support.tiny import make_tiny_model

WINDOWS = torch.randint(100, 124, (2, 32), generator=torch.Generator().manual_seed(0))
KINDS = [TensorType(name, LAYOUTS[name][0]) for name in ("Q4_0", "IQ4_NL")]


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    folder, experts = tmp_path_factory.mktemp("source") / "tiny", {"num_local_experts": 4}
    return spec_of(make_tiny_model(folder, "mixtral", num_hidden_layers=1, **experts))


def on_both(spec, work):
    """Returns what `work` makes of the model on the CPU, and on the other device."""
    plain, unmoved = SourceModel.open(spec), SourceModel.open(spec)
    unmoved.hold(range(len(unmoved.layers)))
    with other_device():
        for layer in unmoved.layers:
            layer._forward_pre_hooks.clear()
        moved = work(SourceModel(unmoved.module, unmoved.config, DEVICE))
    return work(plain), moved


def test_the_stand_in_catches_a_tensor_that_was_left_behind():
    with other_device():
        there = torch.ones(2, device=DEVICE)
        assert (there + there).tolist() == [2, 2]
        with pytest.raises(RuntimeError, match="two devices"):
            there + torch.ones(2)
        with pytest.raises((RuntimeError, TypeError)):
            there.numpy()


@torch.no_grad()
def test_scoring_decoding_and_the_importance_matrix(spec):
    def work(model):
        window = WINDOWS[0].tolist()
        (scored,) = model.run([partial(decoder_logprobs._scored, model, window, [3, 9])])
        sums = activation_sq_sums(model, WINDOWS)
        sampling = Sampling(seed=1, repetition_penalty=1.1)
        made = [Completion(window[:length], length, sampling) for length in (2, 4)]
        source_decoder(model, spec, 2).complete(made)
        counts = {key: count for key, (_, count) in sums.items()}
        return scored.top_ids[:, 0].tolist(), counts, [each.ids for each in made]

    here, there = on_both(spec, work)
    assert here == there


def test_hessians_and_solving(spec, tmp_path, monkeypatch):
    monkeypatch.setattr(solver, "solver_threads", lambda _: 1)
    monkeypatch.setattr(solver, "_in_threads", lambda tasks, *_: chain(*tasks))

    # A tensor subclass cannot give out views in inference mode.
    monkeypatch.setattr(gptq, "_round_rows", gptq._round_rows.__wrapped__)

    def work(model):
        (folder := tmp_path / model.device.type).mkdir()
        gradients, errors = SensitivityPass(model, WINDOWS, folder, seed=0), 0
        gradients.forward()
        list(gradients.backward())
        sources, ids = source_matrices(model, 0), WINDOWS.to(model.device)
        run = LayerRun(model, 0)
        with MatmulHook(model.names, run.record_product):
            model.module(ids, use_cache=False)
        problems = LayerProblems(sources, run.inputs, stats_folder(folder, 0), 32, 1, model.device)

        def problem_of(key):
            given = [0.9 * each for each in run.inputs[key]] if key.expert is None else None
            return problems.of(key, given).smoothed(problems.sensitivity(key).smoothing)

        matrices = [
            Matrix(key.parameter, 0, key, torch.arange(len(values)), values.shape[1], 0)
            for key, values in sources.items()
        ]
        solving = MatrixSolver(matrices, problem_of, model.device)
        for matrix, quantized, _ in solving.solve({each.tensor: KINDS[1] for each in matrices}):
            errors += (quantized.dequantized() - sources[matrix.weight_id]).square().sum()
        priced = solving.losses({each.tensor: KINDS for each in matrices}, {})
        return [float(errors), *sum(losses for _, losses in priced).tolist()]

    here, there = on_both(spec, work)
    assert there == pytest.approx(here, rel=0.05)
