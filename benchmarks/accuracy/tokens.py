"""Prints KL against the amount of calibration text, with a few layers solved and the rest exact.

Each amount holds the smaller ones, and all share the gradients of the smallest.
"""

import argparse
import json
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from benchmarks.accuracy.contenders import Workshop, download
from benchmarks.accuracy.scoring import KINDS, MEAN, Scorer
from modelkiln.common.gguf_types import FILE_TYPES
from modelkiln.formats.gguf.quantize import quantize
from modelkiln.formats.gguf.writer import GgufWriter
from modelkiln.quantize.calibration_source import CalibrationSource
from modelkiln.quantize.files import SolverFile
from modelkiln.quantize.inputs import BUILT_IN_TOKENS, Calibration, WeightFiles
from modelkiln.quantize.layers import write_sequentially
from modelkiln.quantize.matching import layer_of
from modelkiln.recipe.keys import WINDOW
from modelkiln.recipe.model import Target
from modelkiln.source.describe_model import describe_model
from modelkiln.source.model import SourceModel
from modelkiln.source.spec import SourceSpec
from modelkiln.source.torch_device import describe
from modelkiln.stages.cache import cache_dir, key_of
from modelkiln_serve.model.gguf_header import read_gguf

_AMOUNTS = (4096, 8192, 16384, 32768, 65536)
_COLUMNS = (*KINDS, MEAN)


def _nested(windows: list[list[int]]) -> Tensor:
    """Orders the built-in windows so that their first quarter and half are spread over them."""
    built_in = BUILT_IN_TOKENS // WINDOW
    first = sorted(range(built_in), key=lambda number: (number % 2, number % 4))
    return torch.tensor([windows[number] for number in first] + windows[built_in:])


def _laid_out(full: Path, work: Path, layers: Collection[int], kind: str) -> GgufWriter:
    matrices = (tensor for tensor in read_gguf(full).tensors if len(tensor.shape) > 1)
    types = {each.name: kind if layer_of(each.name) in layers else each.type for each in matrices}
    quantize(full, output := work / "model.gguf", FILE_TYPES["Q8_0"].number, types=types)
    return GgufWriter(WeightFiles(full, output, Target(format="gguf", effort="best")))


def _solve(source: CalibrationSource, file: SolverFile, layers: range) -> None:
    given: list[Tensor] = []
    first = source.model.layers[layers.start]
    with first.register_forward_pre_hook(lambda _, args: given.append(args[0])):
        for run, problems in source.layers("Solving"):
            if run.index == layers.start:
                file.reach(run.index, given)
            if run.index in layers:
                file.reach(run.index + 1, write_sequentially(run, problems, file))
            if run.index == layers[-1]:
                return


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.accuracy.tokens", description=__doc__
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="a Hub id")
    parser.add_argument("--prose", type=Path, help="a text to score; default: the built-in prose")
    parser.add_argument("--layers", nargs=2, type=int, default=[4, 6], help="the first and last")
    parser.add_argument("--type", default="Q3_K", help="of those layers' matrices")
    parser.add_argument("--tokens", nargs="+", type=int, choices=_AMOUNTS, default=_AMOUNTS)
    parser.add_argument("--work", type=Path, default=cache_dir() / "accuracy-benchmark")
    options = parser.parse_args()

    folder, layers = download(options.model), range(options.layers[0], options.layers[1] + 1)
    name = f"{options.model.rpartition('/')[2]}-{_AMOUNTS[-1]}"
    workshop = Workshop(folder, options.work / name, _AMOUNTS[-1])
    windows = _nested(json.loads((workshop.calibration() / "windows.json").read_bytes()))
    spec = SourceSpec(folder, describe_model(folder, False), compute=describe("cpu"))
    gradients = workshop.folder / f"gradients-{key_of(windows.tolist(), 'weights')}"
    gradients.mkdir(exist_ok=True)
    calibration = Calibration(spec, windows.tolist(), 0, gradients)
    model, scorer = SourceModel.open(spec, exact=False), Scorer(folder, options.prose)
    whole = CalibrationSource(model, calibration, windows, _AMOUNTS[0] // WINDOW)
    whole.weigh()

    print("\n| Tokens | " + " | ".join(_COLUMNS) + " |\n" + "|---" * (len(_COLUMNS) + 1) + "|")
    with TemporaryDirectory(dir=workshop.folder) as scratch:
        writer = _laid_out(workshop.float_gguf(), Path(scratch), layers, options.type)
        (file := SolverFile(writer, whole.match(writer), Path(scratch))).make_room()
        for tokens in options.tokens:
            _solve(replace(whole, windows=windows[: tokens // WINDOW]), file, layers)
            scores = scorer.score(writer.output)
            print(f"| {tokens} | {' | '.join(f'{scores[k]:.5f}' for k in _COLUMNS)} |", flush=True)


if __name__ == "__main__":
    main()
