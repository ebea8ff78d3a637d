"""Takes one target from its conversion to quantized files, by its `Method`."""

import math
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel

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

_FAR_STOCK = "far-stock.json"
_STOCK_NAMES = {
    "stock": "the stock quantizer",
    "imatrix": "the stock quantizer with an importance matrix",
    "nncf": "NNCF's calibrated methods",
}


class FarStock(BaseModel):
    """A stock file that was measured, and found too far from the source to stand."""

    quant: str
    kl: float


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
    _wider: "Quantizing | None" = None
    """A target with more bits whose stock file is far, so that this one's was not made."""

    def begin(self, converted: Path, others: list["Quantizing"]) -> None:
        """Does all that comes before the solver. `others` have begun, and will share its pass.

        1. Run the stock quantizer, unless the solver will replace its values in any case.
        2. At `effort: auto`, measure that file, and let it stand if it is close to the source.
        """
        method, target, mark = self.method, self.build.target, self.work / LAID_OUT
        self._wider = next(filter(self._is_farther_than, others), None)
        must_measure = method.solver == "if_far" and not self._wider
        if not mark.exists() or (must_measure and not self._far_stock):
            for folder in (self.build.folder, self.work):
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
        self.files = BACKENDS[target.format].prepare(self.build, converted)
        if mark.exists() and not self.files.output.exists():  # It was interrupted after splitting.
            self.forget()
            self.begin(converted, others)
            return
        if method.stock != "stock" and method.tokens and not self.files.importance:
            self._calibrate_stock()
        if method.solver == "never":
            self._stock_file = self._stock(method.stock, method.reason)
        elif must_measure and not mark.exists():
            close = self._stock(method.stock, "its file is already close to the source")
            # The user's own text is calibrated on, however close the stock file is.
            most = -1 if target.calibration.text else self._close_kl
            if (kl := self._measure(most)) <= most:
                note = f"{close.note.removesuffix('.')} (KL {kl:.3f})."
                self._stock_file = close.model_copy(update={"note": note, "stock_kl": kl})
            else:
                self._keep(FarStock(quant=target.quant, kl=kl))
                mark.touch()

    def _is_farther_than(self, other: "Quantizing") -> bool:
        """Tells whether this stock file must be far, since one with a whole bit more is."""
        is_alike = self._judged_by == other._judged_by and self._bits + 1 <= other._bits
        return is_alike and other.needs_solver and (other._stock_kl or 0) > self._close_kl

    @property
    def _close_kl(self) -> float:
        return min(CLOSE_KL, self.build.target.gates.max_kl or CLOSE_KL)

    @property
    def _judged_by(self) -> object:
        target = self.build.target
        return self.method, target.format, target.imatrix, target.gates.text, target.gates.max_kl

    @property
    def needs_solver(self) -> bool:
        return not self._stock_file and self.outcome is None

    def confirm(self) -> bool:
        """Tells whether the pass may stand. It must beat the stock file that stood for this one."""
        if not (wider := self._wider) or not isinstance(self.outcome, list):
            return True
        with suppress(KilnError):  # It is raised again in the wider target's own turn.
            if (far := wider._far_stock) and wider._solved_kl < far.kl:
                self._keep(far)
                return True
        return False

    def finish(self) -> Quantization:
        """Says how the weights were made. At `effort: auto`, solved ones must measure better."""
        if self._stock_file:
            return self._stock_file
        return self._solved(self._far_stock).model_copy(update={"stock_kl": self._stock_kl})

    @property
    def _stock_kl(self) -> float | None:
        """The KL of its own stock file, if that was measured and found far."""
        far = self._far_stock
        return far.kl if far and far.quant == self.build.target.quant else None

    @property
    def _far_stock(self) -> FarStock | None:
        file = self.work / _FAR_STOCK
        return FarStock.model_validate_json(file.read_bytes()) if file.exists() else None

    def _keep(self, far: FarStock) -> None:
        (partial := self.work / f"{_FAR_STOCK}.partial").write_text(far.model_dump_json())
        partial.replace(self.work / _FAR_STOCK)

    def forget(self) -> None:
        """Keeps a later run from resuming with these files."""
        (self.work / LAID_OUT).unlink(missing_ok=True)

    def _solved(self, far: FarStock | None) -> Quantization:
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
        if not far:
            self.notices += left
            note = backend.solver_note(self.files)
            return self._record("solver", f"modelkiln's solver, since the effort is `best`. {note}")
        if far.quant != target.quant:
            why = f"since even the stock {far.quant} has a KL of {far.kl:.3f}"
        elif (kl := self._solved_kl) < far.kl:
            why = f"which lowered KL from the stock file's {far.kl:.3f} to {kl:.3f}"
        else:
            self.measured.clear()
            return self._stock(self.method.stock, f"calibrating brought no gain (KL {kl:.3f})")
        text = "the recipe's" if target.calibration.text else "built-in"
        note = f"modelkiln's solver, calibrated on {self._tokens} tokens of {text} text, {why}."
        # Nobody asked for the solver, so what it left undone is no warning.
        said, self.notices = self.notices + left, []
        return self._record("solver", " ".join([note, *(f"{n[0].upper()}{n[1:]}." for n in said)]))

    def _record(self, method: str, note: str) -> Quantization:
        can_calibrate = self.plan.info.is_decoder and method != "solver"
        return Quantization(
            method=method,
            note=note.strip(),
            remedy=cheapest_remedy(self.build.target, self._bits, can_calibrate),
            calibration_tokens=self._tokens if method != "stock" and self.method.tokens else None,
        )

    @property
    def _bits(self) -> float:
        return BACKENDS[self.build.target.format].quants.get(self.build.target.quant, 0)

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

    @cached_property
    def _solved_kl(self) -> float:
        return self._measure(math.inf)

    def _measure(self, most_kl: float) -> float:
        """Returns the file's KL. Within `most_kl`, it also keeps all the figures of `quality`."""
        build, target = self.build, self.build.target
        path = engine_path(build.folder, self.files.output.name)
        model = StandIn(target.format, path, self.device)
        figures = measure(build.source, target, model, target.quant, build.run, most_kl=most_kl)
        self.measured = {self.device: figures} if figures["kl"] <= most_kl else {}
        return float(figures["kl"])
