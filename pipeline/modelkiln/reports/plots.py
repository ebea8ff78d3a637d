"""The geometry of the page's plots. The template draws them as SVG, so no script is needed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeGuard

from modelkiln.reports.report import ArtifactReport

WIDTH, HEIGHT = 480, 300
LEFT, RIGHT, TOP, BOTTOM = 62, 456, 14, 254

Point = tuple[float, float]


@dataclass
class Series:
    name: str
    colour: int
    points: list[Point]
    marked: Point | None = None
    """The artifact as it is."""
    limit: float | None = None
    """Drawn as a dashed line, if it lies in view."""


@dataclass
class Axis:
    label: str
    ticks: list[float]
    start: int
    end: int

    @classmethod
    def covering(cls, label: str, largest: float, start: int, end: int) -> "Axis":
        """From zero, in round steps."""
        largest = largest * 1.04 or 1
        power = 10 ** math.floor(math.log10(largest / 5))
        step = next(power * n for n in (1, 2, 5, 10, 20) if power * n * 6 >= largest)
        return cls(label, [step * n for n in range(math.ceil(largest / step) + 1)], start, end)

    def at(self, value: float) -> float:
        return round(self.start + (self.end - self.start) * value / self.ticks[-1], 1)


@dataclass
class Plot:
    title: str
    caption: str
    x_label: str
    y_label: str
    series: list[Series] = field(default_factory=list)

    @property
    def x(self) -> Axis:
        return Axis.covering(self.x_label, max(x for x, _ in self._points), LEFT, RIGHT)

    @property
    def y(self) -> Axis:
        return Axis.covering(self.y_label, max(y for _, y in self._points), BOTTOM, TOP)

    @property
    def _points(self) -> list[Point]:
        return [point for one in self.series for point in [*one.points, one.marked] if point]


def plots(artifacts: Sequence[ArtifactReport], names: Sequence[str] | None = None) -> list[Plot]:
    """Only those that have something to show."""
    quality = Plot(
        "Size against KL",
        "Lower left is better.",
        "Size (MB)",
        "KL from the source, a token",
    )
    speed = Plot("Size against speed", "Upper left is better.", "Size (MB)", "Tokens a second")
    memory = Plot(
        "Memory against context",
        "A dot is the configured context; a dashed line is a budget.",
        "Context of each request (tokens)",
        "Memory (MB)",
    )
    for colour, artifact in enumerate(artifacts):
        name = names[colour] if names else artifact.served_name
        figures = {gate.gate: gate.figures for gate in artifact.gates}
        if _is_amount(rate := figures.get("smoke", {}).get("tokens_per_second")):
            speed.series.append(Series(name, colour, [], (artifact.bytes / 1e6, rate)))
        if _is_amount(kl := figures.get("quality", {}).get("kl")):
            quality.series.append(Series(name, colour, [], (artifact.bytes / 1e6, kl)))
        fit = figures.get("fit", {})
        curve = fit.get("memory_by_context")
        points = map(_in_megabytes, curve if isinstance(curve, list) else [])
        if line := [point for point in points if point]:
            marked = _in_megabytes([fit.get("context"), fit.get("total_bytes")])
            budget = fit.get("budget_bytes")
            limit = budget / 1e6 if _is_amount(budget) else None
            memory.series.append(Series(name, colour, line, marked, limit))
    return [plot for plot in (quality, speed, memory) if plot.series]


def _is_amount(value: Any) -> TypeGuard[float]:
    """Figures come from manifests, and a broken model's KL can be infinite or NaN."""
    return isinstance(value, int | float) and (value == 0 or 1e-30 < value < 1e30)


def _in_megabytes(pair: Any) -> Point | None:
    if isinstance(pair, list | tuple) and len(pair) == 2 and all(map(_is_amount, pair)):
        return pair[0], pair[1] / 1e6
    return None
