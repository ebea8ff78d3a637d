"""Makes the files to compare. A peer's file is made once, and kept in the work folder."""

import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import modelkiln
from benchmarks.accuracy import peers
from benchmarks.peer import peer_tool
from modelkiln.repository.artifact import Artifact

IR, Q4_0, AUTO = "int4", "Q4_0", "auto"
COMPARISONS = (IR, Q4_0, AUTO)
_STOCK_TYPES = ("Q2_K", "IQ3_M", "Q3_K_S", "IQ4_XS", "IQ4_NL", "Q3_K_M", "Q4_K_S", "Q4_K_M")
_NNCF = {"int4": (), "int4 AWQ + scale estimation": ("awq", "scale_estimation")}


@dataclass(frozen=True)
class Contender:
    tool: str
    label: str
    path: Path
    """A GGUF file or an IR folder."""

    @property
    def weights(self) -> Path:
        return self.path / "openvino_model.bin" if self.path.is_dir() else self.path

    @property
    def size(self) -> int:
        return self.weights.stat().st_size


@dataclass
class Workshop:
    source: Path
    folder: Path
    tokens: int
    budgets: list[int]
    """In MB, for `auto`, besides the size of the stock Q4_0."""

    def _made(self, name: str, make: Callable[[Path], None]) -> Path:
        if not (done := self.folder / name).is_dir():
            print(f"Making {name}", flush=True)
            partial_folder = done.with_name(f"{name}.partial")
            shutil.rmtree(partial_folder, ignore_errors=True)
            partial_folder.mkdir(parents=True)
            make(partial_folder)
            partial_folder.rename(done)
        return done

    def _calibration(self) -> Path:
        return self._made("calibration", partial(peers.write_calibration, self.source, self.tokens))

    def llama_quantize(self, quant: str, imatrix: bool = True) -> Contender:
        full = self._made("float-gguf", partial(peers.float_gguf, self.source)) / "model.gguf"
        make = partial(peers.llama_imatrix, peer_tool("llama-imatrix"), full, self._calibration())
        matrix = self._made("llama-imatrix", make) / "imatrix.gguf" if imatrix else None
        make = partial(peers.llama_quantize, peer_tool("llama-quantize"), full, quant, matrix)
        folder = self._made(f"llama-{quant}{'-imatrix' * imatrix}", make)
        return Contender("llama-quantize", quant + " imatrix" * imatrix, folder / "model.gguf")

    def nncf(self, label: str) -> Contender:
        full = self._made("float-ir", partial(peers.float_ir, self.source))
        make = partial(peers.nncf_int4, full, self._calibration(), _NNCF[label])
        return Contender("NNCF", label, self._made("-".join(("nncf", *_NNCF[label])), make))

    def auto_round(self) -> Contender:
        make = partial(peers.auto_round, self.source, self._calibration())
        return Contender("auto-round", Q4_0, self._made("auto-round", make) / "model.gguf")

    def peers(self, comparisons: list[str]) -> list[Contender]:
        found = [self.nncf(label) for label in _NNCF if IR in comparisons]
        if {Q4_0, AUTO} & set(comparisons):
            found += [self.llama_quantize(Q4_0, imatrix) for imatrix in (False, True)]
        return found + [self.llama_quantize(kind) for kind in _STOCK_TYPES if AUTO in comparisons]

    def _targets(self, comparisons: list[str]) -> dict[str, dict[str, Any]]:
        targets: dict[str, dict[str, Any]] = {}
        if IR in comparisons:
            targets[IR] = {"quant": IR, "group_size": 64, "effort": "best"}
        if Q4_0 in comparisons:
            targets[Q4_0] = {"quant": Q4_0, "effort": "best"}
        if AUTO in comparisons:
            # The size of the stock Q4_0, which is 92 MB for SmolLM2-135M.
            budget = math.ceil(self.llama_quantize(Q4_0).size / 1e6)
            for size in (f"{megabytes}MB" for megabytes in (budget, *self.budgets)):
                targets[f"{AUTO}-{size}"] = {"format": "gguf", "quant": AUTO, "max_size": size}
        return targets

    def ours(self, comparisons: list[str], reuse: bool) -> list[Contender]:
        """Real exports, with every gate on."""
        root, targets = self.folder / "models", self._targets(comparisons)
        common = {"calibration": {"tokens": self.tokens}}
        wanted = [
            keys | common | {"variant": variant}
            for variant, keys in targets.items()
            if not (reuse and (root / "model" / variant).is_dir())
        ]
        if wanted:
            print(f"Exporting {len(wanted)} targets", flush=True)
            modelkiln.export(self.source, name="model", out=root, settings={"targets": wanted})
        paths = {variant: Artifact.open(root / "model" / variant).model_path for variant in targets}
        return [Contender("modelkiln", variant, path) for variant, path in paths.items()]
