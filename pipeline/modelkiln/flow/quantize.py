"""Takes one target from its conversion to quantized files, by its `Method`."""

import shutil
import sys
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from modelkiln.flow.calibration_text import calibration_windows
from modelkiln.flow.method import CLOSE_KL, Method
from modelkiln.flow.plan import Plan
from modelkiln.flow.stand_in import measure
from modelkiln.formats import BACKENDS
from modelkiln.formats.base import Build, StockMethod
from modelkiln.quantize.inputs import LAID_OUT, UnsolvableError, WeightFiles, Windows
from modelkiln.recipe.accuracy import cheapest_remedy
from modelkiln.recipe.keys import AUTO
from modelkiln.source.spec import StandIn
from modelkiln_serve.common.errors import InputError, KilnError
from modelkiln_serve.model.files import engine_path
from modelkiln_serve.model.manifest import Quantization

_STOCK_KL = "stock-kl"
# A stock file of so many bits usually stands. It is measured in full, which `quality` then reuses.
_SELDOM_FAR_BITS = 6
_STOCK_NAMES = {
    "stock": "the stock quantizer",
    "imatrix": "the stock quantizer with an importance matrix",
    "nncf": "NNCF's calibrated methods",
}


@dataclass
class Quantizing:
    """Writes one target's files into `build.folder`.

    The solver runs between `begin` and `finish`, so that one pass can serve several targets.
    """

    plan: Plan
    build: Build
    method: Method
    work: Path
    """The solver's marks. With `build.folder`, they let it resume."""
    notices: list[str] = field(default_factory=list)
    """They become warnings of the `tensors` gate."""
    measured: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By device, the figures of `quality` for the final files, if choosing them needed those."""
    outcome: list[str] | KilnError | None = None
    """Once the solver has run: a notice for each kind of tensor that it left, or its error."""
    files: WeightFiles = field(init=False)
    _stock_file: Quantization | None = None
    """How the stock quantizer made the file, if that one is final."""

    def begin(self, converted: Path) -> None:
        """Does all that comes before the solver.

        1. Run the stock quantizer, unless the solver will replace its values in any case.
        2. At `effort: auto`, measure that file, and let it stand if it is close to the source.
        """
        method, target, mark = self.method, self.build.target, self.work / LAID_OUT
        if not mark.exists():
            for folder in (self.build.folder, self.work):
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
        self.files = BACKENDS[target.format].prepare(self.build, converted)
        if mark.exists() and not self.files.output.exists():  # It was interrupted after splitting.
            self.forget()
            self.begin(converted)
            return
        if method.stock != "stock" and method.tokens and not self.files.importance:
            self._calibrate_stock()
        if method.solver == "never":
            self._stock_file = self._stock(method.stock, method.reason)
        elif method.solver == "if_far" and not mark.exists():
            bits = BACKENDS[target.format].quants.get(target.quant, 0)
            close = self._stock(method.stock, "its file is already close to the source")
            kl = self._measure(short=bits < _SELDOM_FAR_BITS)
            if kl <= min(CLOSE_KL, target.gates.max_kl or CLOSE_KL) and not target.calibration.text:
                note = f"{close.note.removesuffix('.')} (KL {kl:.3f})."
                self._stock_file = close.model_copy(update={"note": note, "stock_kl": kl})
            else:
                self.measured.clear()
                (self.work / _STOCK_KL).write_text(str(kl))
                mark.touch()

    @property
    def needs_solver(self) -> bool:
        return not self._stock_file and self.outcome is None

    def finish(self) -> Quantization:
        """Says how the weights were made. At `effort: auto`, solved ones must measure better."""
        if self._stock_file:
            return self._stock_file
        is_measured = self.method.solver == "if_far"
        stock_kl = float((self.work / _STOCK_KL).read_text()) if is_measured else None
        return self._solved(stock_kl).model_copy(update={"stock_kl": stock_kl})

    def forget(self) -> None:
        """Keeps a later run from resuming with these files."""
        (self.work / LAID_OUT).unlink(missing_ok=True)

    def _solved(self, stock_kl: float | None) -> Quantization:
        target, backend = self.build.target, BACKENDS[self.build.target.format]
        if isinstance(left := self.outcome, UnsolvableError):
            if target.quant == AUTO:
                raise InputError(f"`quant: auto` needs the solver, and {left}") from left
            best = backend.best_stock_method(target, self.plan.info)
            if best not in ("stock", self.method.stock):
                self._calibrate_stock()
            return self._stock(best, f"the solver cannot take this model: {left}")
        if isinstance(left, KilnError):
            raise left
        assert left is not None
        if stock_kl is None:
            self.notices += left
            speed = backend.speed_note(self.files.output) if target.quant == AUTO else ""
            return self._record(
                "solver", f"modelkiln's solver, since the effort is `best`. {speed}"
            )
        if (kl := self._measure(short=False)) >= stock_kl:
            self.measured.clear()
            reason = f"calibrating brought no gain (KL {kl:.3f})"
            return self._stock(self.method.stock, reason)
        text = "the recipe's" if target.calibration.text else "built-in"
        note = (
            f"modelkiln's solver, calibrated on {self._tokens} tokens of {text} text, since "
            f"the stock file was far from the source (KL {stock_kl:.3f}, now {kl:.3f})."
        )
        # Nobody asked for the solver, so what it left undone is no warning.
        said, self.notices = self.notices + left, []
        return self._record("solver", " ".join([note, *(f"{n[0].upper()}{n[1:]}." for n in said)]))

    def _record(self, method: str, note: str) -> Quantization:
        target = self.build.target
        bits = BACKENDS[target.format].quants.get(target.quant, 0)
        can_calibrate = self.plan.info.is_decoder and method != "solver"
        return Quantization(
            method=method,
            note=note.strip(),
            remedy=cheapest_remedy(target, bits, can_calibrate),
            calibration_tokens=self._tokens if method != "stock" and self.method.tokens else None,
        )

    @cached_property
    def windows(self) -> Windows:
        """The calibration text."""
        build, asked = self.build, self.method.tokens
        windows = calibration_windows(self.plan, build.source, build.target, asked, build.run)
        if (tokens := sum(map(len, windows))) < asked / 2:
            self.notices.append(
                f"the calibration text gave {tokens} tokens of the {asked} asked for"
            )
        return windows

    @property
    def _tokens(self) -> int:
        return sum(map(len, self.windows))

    def _calibrate_stock(self) -> None:
        backend = BACKENDS[self.build.target.format]
        self.files = backend.calibrate_stock(self.build, self.files, self.windows)

    def _stock(self, method: StockMethod, reason: str) -> Quantization:
        self.forget()
        BACKENDS[self.build.target.format].quantize(self.build, self.files)
        return self._record(method, f"{_STOCK_NAMES[method]}, since {reason}.")

    @cached_property
    def device(self) -> str:
        """The device on which the file is measured."""
        target = self.build.target
        return self.plan.runtime_device(target, self.plan.artifact_bytes(target)) or "CPU"

    def _measure(self, short: bool) -> float:
        """Returns the file's KL. The long window adds nothing to that, but `quality` needs it."""
        build = self.build
        path = engine_path(build.folder, self.files.output.name)
        model = StandIn(build.target.format, path, self.device)
        windows = sys.maxsize if short else None
        figures = measure(build.source, build.target, model, build.target.quant, build.run, windows)
        self.measured = {} if short else {self.device: figures}
        return float(figures["kl"])
