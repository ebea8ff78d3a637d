"""Makes the files to compare. A peer's file is made once, and kept in the work folder."""

import math
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

import modelkiln
from benchmarks.accuracy import peers
from benchmarks.accuracy.scoring import weights_file
from benchmarks.accuracy.stopwatch import Stopwatch
from benchmarks.peer import peer_tool
from modelkiln.repository.artifact import Artifact

IR, Q4_0, Q4_K_M, Q3_K_M, AUTO, DEFAULT = "int4", "Q4_0", "Q4_K_M", "Q3_K_M", "auto", "default"
COMPARISONS = (Q4_K_M, Q3_K_M, Q4_0, AUTO, IR, DEFAULT)
"""`default` is Q4_K_M at the default effort. All others are at `best`."""
STOCK_TYPES = ("Q2_K", "IQ3_M", "Q3_K_S", "IQ4_XS", "IQ4_NL", "Q3_K_M", "Q4_K_S", "Q4_K_M")
_NNCF = {"int4": (), "int4 AWQ + scale estimation": ("awq", "scale_estimation")}
_UNTIMED = {"gates": {"skip": ["behaviour", "tasks"]}}


def download(model: str) -> Path:
    patterns = ["*.json", "*.txt", "*.safetensors", "*.model", "*.jinja"]
    return Path(snapshot_download(model, allow_patterns=patterns))


@dataclass(frozen=True)
class Contender:
    tool: str
    label: str
    path: Path
    """A GGUF file or an IR folder."""

    @property
    def size(self) -> int:
        return weights_file(self.path).stat().st_size


@dataclass
class Workshop:
    source: Path
    folder: Path
    tokens: int
    budgets: list[int] = field(default_factory=list)
    """In MB, for `auto`, besides the sizes of the stock files of the types `size_of`."""
    size_of: list[str] = field(default_factory=list)
    rivals: list[str] = field(default_factory=list)
    """The stock types that `auto` is compared with."""

    def _seconds_file(self, name: str) -> Path:
        return self.folder / f"{name}.seconds"

    def cold_seconds(self, quant: str) -> tuple[float, float] | None:
        """modelkiln's, with its sampling and its gates, and the stock tools'."""
        stock = f"llama-{quant.removesuffix(f'-{DEFAULT}')}-imatrix"
        steps = ("calibration", quant), ("float-gguf", "llama-imatrix", stock)
        if not all(self._seconds_file(name).is_file() for names in steps for name in names):
            return None
        ours, theirs = (sum(float(self._seconds_file(n).read_text()) for n in s) for s in steps)
        return ours, theirs

    def _made(self, name: str, make: Callable[[Path], None]) -> Path:
        if not (done := self.folder / name).is_dir():
            print(f"Making {name}", flush=True)
            partial_folder = done.with_name(f"{name}.partial")
            shutil.rmtree(partial_folder, ignore_errors=True)
            partial_folder.mkdir(parents=True)
            started = time.monotonic()
            make(partial_folder)
            self._seconds_file(name).write_text(str(time.monotonic() - started))
            partial_folder.rename(done)
        return done

    def calibration(self) -> Path:
        return self._made("calibration", partial(peers.write_calibration, self.source, self.tokens))

    def float_gguf(self) -> Path:
        return self._made("float-gguf", partial(peers.float_gguf, self.source)) / "model.gguf"

    def llama_quantize(self, quant: str, imatrix: bool = True) -> Contender:
        full = self.float_gguf()
        make = partial(peers.llama_imatrix, peer_tool("llama-imatrix"), full, self.calibration())
        matrix = self._made("llama-imatrix", make) / "imatrix.gguf" if imatrix else None
        make = partial(peers.llama_quantize, peer_tool("llama-quantize"), full, quant, matrix)
        folder = self._made(f"llama-{quant}{'-imatrix' * imatrix}", make)
        return Contender("llama-quantize", quant + " imatrix" * imatrix, folder / "model.gguf")

    def nncf(self, label: str) -> Contender:
        full = self._made("float-ir", partial(peers.float_ir, self.source))
        make = partial(peers.nncf_int4, full, self.calibration(), _NNCF[label])
        return Contender("NNCF", label, self._made("-".join(("nncf", *_NNCF[label])), make))

    def auto_round(self) -> Contender:
        make = partial(peers.auto_round, self.source, self.calibration())
        return Contender("auto-round", Q4_0, self._made("auto-round", make) / "model.gguf")

    def peers(self, comparisons: list[str]) -> list[Contender]:
        found = [self.nncf(label) for label in _NNCF if IR in comparisons]
        found += [self.llama_quantize(Q4_0, imatrix=False)] if Q4_0 in comparisons else []
        kinds = {IR: [], DEFAULT: [Q4_K_M], AUTO: [*self.size_of, *self.rivals]}
        wanted = (kind for each in comparisons for kind in kinds.get(each, [each]))
        return found + list(map(self.llama_quantize, dict.fromkeys(wanted)))

    def _targets(self, comparison: str) -> dict[str, dict[str, Any]]:
        if comparison == DEFAULT:
            return {f"{Q4_K_M}-{DEFAULT}": {"quant": Q4_K_M}}
        best = {"quant": comparison, "effort": "best", "calibration": {"tokens": self.tokens}}
        if comparison != AUTO:
            return {comparison: best | ({"group_size": 64} if comparison == IR else {})}
        sizes = (self.llama_quantize(kind).size for kind in self.size_of)
        budgets = *(math.ceil(size / 1e6) for size in sizes), *self.budgets
        return {f"{AUTO}-{n}MB": best | {"format": "gguf", "max_size": f"{n}MB"} for n in budgets}

    def ours(self, comparisons: list[str], reuse: bool) -> list[Contender]:
        """Real exports. They share work, so only the first is timed, and it has every gate on."""
        folder = self.folder / "models" / "model"
        targets = {name: keys for each in comparisons for name, keys in self._targets(each).items()}
        if wanted := [name for name in targets if not (reuse and (folder / name).is_dir())]:
            print(f"Exporting {len(wanted)} targets", flush=True)
            first, *rest = (targets[name] | {"variant": name} for name in wanted)
            settings = {"targets": [first, *(keys | _UNTIMED for keys in rest)]}
            self.calibration()
            started = time.time()
            modelkiln.export(
                self.source,
                name=folder.name,
                out=folder.parent,
                settings=settings,
                reuse=reuse,
                progress=Stopwatch(),
            )
            if not reuse:
                ended = (folder / wanted[0]).stat().st_ctime
                self._seconds_file(wanted[0]).write_text(str(ended - started))
        return [Contender("modelkiln", n, Artifact.open(folder / n).model_path) for n in targets]
