"""Runs the calibration text through the source, and states each layer's problems."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from modelkiln.quantize.files import Matches
from modelkiln.quantize.hessian import LayerProblems
from modelkiln.quantize.inputs import (
    BATCH,
    Calibration,
    Layer,
    weighed_windows,
)
from modelkiln.quantize.matching import find_matrices, source_matrices
from modelkiln.quantize.matmul_hook import WeightId
from modelkiln.quantize.sensitivity import SensitivityPass
from modelkiln.quantize.stats import stats_folder
from modelkiln.quantize.streams import LayerRun, source_layers
from modelkiln.quantize.writer import Writer
from modelkiln.source.model import SourceModel
from modelkiln.stages.children import begin_step, report_progress


@dataclass(frozen=True)
class CalibrationSource:
    """The source, with the text that calibrates on it."""

    model: SourceModel
    calibration: Calibration
    windows: Tensor
    weighed: int
    """Gradients are taken on this many windows. They are spread over the text, and put first."""

    @classmethod
    def open(cls, calibration: Calibration) -> "CalibrationSource":
        model, windows = SourceModel.open(calibration.source, exact=False), calibration.windows
        weighed = weighed_windows(count := len(windows))
        first = {number * count // weighed for number in range(weighed)}
        ordered = [windows[n] for n in sorted(range(count), key=lambda n: n not in first)]
        return cls(model, calibration, torch.tensor(ordered).to(model.device), weighed)

    @property
    def batches(self) -> list[Tensor]:
        return list(self.windows.split(BATCH))

    def match(self, writer: Writer) -> Matches:
        quantized = writer.types()
        return find_matrices(self.model, (t for t in writer.float_tensors() if t[0] in quantized))

    def weigh(self) -> None:
        """Collects each matrix's sensitivity, unless that is done."""
        text = self.calibration
        gradients = SensitivityPass(
            self.model, self.windows[: self.weighed], text.folder, text.seed
        )
        if not gradients.is_collected:
            begin_step("Running the calibration text through the source")
            gradients.forward()
            begin_step("Weighing its tokens by their gradients")
            for done in gradients.backward():
                report_progress(done, len(self.model.layers))

    def problems(self, layer: Layer, inputs: Mapping[WeightId, list[Tensor]]) -> LayerProblems:
        model, (count, length) = self.model, self.windows.shape
        folder = stats_folder(self.calibration.folder, layer)
        repeats = 1 if layer is None else count / self.weighed
        sources = source_matrices(model, layer)
        return LayerProblems(sources, inputs, folder, length, repeats, model.device, model.dtype)

    def layers(self, label: str) -> Iterator[tuple[LayerRun, LayerProblems]]:
        begin_step(f"{label}, layer by layer")
        report_progress(0, count := len(self.model.layers))
        for run in source_layers(self.model, self.batches):
            yield run, self.problems(run.index, run.inputs)
            report_progress(run.index + 1, count)
