"""Lays out the plots of a table of variants, and draws them as SVG, which needs no script."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import combinations

from jinja2 import Environment, PackageLoader

from modelkiln.common.markdown import printable
from modelkiln.repository.variants import Variant

WIDTH, HEIGHT = 480, 300
LEFT, RIGHT, TOP, BOTTOM = 62, 456, 14, 254
COLOURS = ("#2a7fd4", "#e07b00", "#1b9e77", "#c2569e", "#7a6ad8", "#a6761d", "#d64545", "#7f8b99")
_LETTER_WIDTH, _LINE_HEIGHT, _GAP = 7.5, 13, 9
# The gate rounds a smaller KL to 0, which a logarithmic axis cannot show.
_LEAST_LOSS = 1e-5

Point = tuple[float, float]


@dataclass
class Series:
    """Holds what a plot shows of one variant."""

    name: str
    colour: str
    dot: Point
    line: Sequence[Point] = ()
    limit: float | None = None
    """A value to draw as a dashed line, if it lies in view."""
    hollow: bool = False
    """Whether the dot is hollow, which means that the variant failed a gate."""


@dataclass
class Axis:
    """Maps values between its first and last tick to pixels."""

    ticks: list[float]
    start: int
    end: int
    scale: Callable[[float], float] = float

    @classmethod
    def linear(cls, least: float, most: float, start: int, end: int) -> "Axis":
        """Makes an axis that covers the range in round steps, with a little room around it."""
        margin = max((most - least) / 25, most / 50, 1e-9) if most else 1
        least, most = max(0, least - margin), most + margin
        power = 10 ** math.floor(math.log10((most - least) / 5))
        step = next(power * n for n in (1, 2, 5, 10, 20) if power * n * 6 >= most - least)
        steps = range(math.floor(least / step), math.ceil(most / step) + 1)
        return cls([step * n for n in steps], start, end)

    @classmethod
    def logarithmic(cls, least: float, most: float, start: int, end: int) -> "Axis":
        powers = range(math.floor(math.log10(least)), math.floor(math.log10(most)) + 2)
        return cls([10.0**power for power in powers], start, end, math.log10)

    def at(self, value: float) -> float:
        first, last = self.scale(self.ticks[0]), self.scale(self.ticks[-1])
        share = (self.scale(value) - first) / (last - first)
        return round(self.start + (self.end - self.start) * share, 1)


@dataclass
class Plot:
    """Holds a plot's words and series, and places its axes and labels."""

    title: str
    caption: str
    x_label: str
    y_label: str
    series: list[Series]
    logarithmic: bool = False
    from_zero: bool = True
    has_legend: bool = False
    """Whether the names go in the upper left corner, since the dots lie too close together."""

    @cached_property
    def x(self) -> Axis:
        values = [x for one in self.series for x, _ in (one.dot, *one.line)]
        return Axis.linear(min(values), max(values), LEFT, RIGHT)

    @cached_property
    def y(self) -> Axis:
        values = [y for one in self.series for _, y in (one.dot, *one.line)]
        if self.logarithmic:
            return Axis.logarithmic(min(values), max(values), BOTTOM, TOP)
        return Axis.linear(0 if self.from_zero else min(values), max(values), BOTTOM, TOP)

    @cached_property
    def labels(self) -> list[Point]:
        """Places each series' name beside its dot, where it covers the fewest dots and names."""
        if self.has_legend:
            widths = (len(one.name) * _LETTER_WIDTH for one in self.series)
            return [(LEFT + _GAP + w / 2, TOP + n * _LINE_HEIGHT) for n, w in enumerate(widths, 1)]
        dots = [(self.x.at(one.dot[0]), self.y.at(one.dot[1])) for one in self.series]
        taken = [(x - 5, x + 5, y) for x, y in dots]
        for one, (x, y) in zip(self.series, dots, strict=True):
            width = len(one.name) * _LETTER_WIDTH
            boxes = [
                (left, left + width, y + lines * _LINE_HEIGHT)
                for lines in (0, -1, 1, -2, 2, -3, 3)
                for left in (x + _GAP, x - _GAP - width)
            ]
            taken.append(min(boxes, key=lambda box: _clashes(box, taken)))
        return [(round((left + right) / 2, 1), y + 4) for left, right, y in taken[len(dots) :]]


def _clashes(box: tuple[float, float, float], taken: list[tuple[float, float, float]]) -> int:
    """Counts the boxes that this one overlaps. Each is its left, its right and its middle line."""
    left, right, y = box
    is_outside = left < LEFT or right > WIDTH or not TOP / 2 <= y <= BOTTOM
    overlaps = (a < right and left < b and abs(y - at) < _LINE_HEIGHT - 0.5 for a, b, at in taken)
    return sum(overlaps) + len(taken) * is_outside


def _against_size(
    variants: Sequence[Variant], value_of: Callable[[Variant], float | None]
) -> list[Series]:
    return [
        Series(v.label, COLOURS[n % len(COLOURS)], (v.bytes / 1e6, value), hollow=bool(v.fault))
        for n, v in enumerate(variants)
        if v.bytes and (value := value_of(v)) is not None
    ]


def size_against_loss(variants: Sequence[Variant]) -> Plot:
    """Plots the KL; or for encoders, how far the cosine or the rank agreement is from 1."""
    losses: dict[str, Callable[[Variant], float | None]] = {
        "KL from the source": lambda v: v.kl,
        "1 - least cosine": lambda v: None if v.cosine is None else 1 - v.cosine,
        "1 - rank agreement": lambda v: None if v.rank_agreement is None else 1 - v.rank_agreement,
    }
    each = {label: _against_size(variants, loss) for label, loss in losses.items()}
    label, series = max(each.items(), key=lambda item: len(item[1]))
    for one in series:
        one.dot = one.dot[0], max(one.dot[1], _LEAST_LOSS)
    caption = "Lower left is better." + " A hollow dot failed a gate." * any(
        s.hollow for s in series
    )
    scored = (variant for variant in variants if variant.kl is not None)
    if not all(one.has_same_text(other) for one, other in combinations(scored, 2)):
        caption += " The KLs were not all scored on the same text."
    return Plot("Size against loss", caption, "Size (MB)", label, series, logarithmic=True)


def _size_against_recovery(variants: Sequence[Variant]) -> Plot:
    series = _against_size(variants, lambda v: None if v.recovery is None else 100 * v.recovery)
    measured = (v for v in variants if v.bytes and v.recovery is not None)
    for one, variant in zip(series, measured, strict=True):
        one.line = [(one.dot[0], 100 * bound) for bound in variant.recovery_interval or ()]
        one.limit = 100
    caption = "A bar is the 95% interval, and the dashed line is the source."
    labels = "Size (MB)", "Task recovery (%)"
    return Plot("Size against task recovery", caption, *labels, series, from_zero=False)


def _size_against_speed(variants: Sequence[Variant]) -> Plot:
    series = _against_size(variants, lambda variant: variant.tokens_per_second)
    return Plot("Size against speed", "Upper left is better.", "Size (MB)", "Tokens/s", series)


def _memory_against_context(variants: Sequence[Variant]) -> Plot:
    series = [
        Series(
            variant.label,
            COLOURS[n % len(COLOURS)],
            (variant.context, (variant.gpu_bytes or variant.memory_bytes) / 1e6),
            [(context, size / 1e6) for context, size in variant.memory_by_context],
            variant.budget_bytes and variant.budget_bytes / 1e6,
        )
        for n, variant in enumerate(variants)
        if variant.memory_by_context and variant.context and variant.memory_bytes
    ]
    caption = "For all its parallel requests. A dot is its context, and a dashed line a budget."
    labels = "Context of each request (tokens)", "Memory (MB)"
    return Plot("Memory against context", caption, *labels, series, has_legend=True)


def plots(variants: Sequence[Variant]) -> list[Plot]:
    """Returns the page's plots, without those that have nothing to show."""
    makers = size_against_loss, _size_against_recovery, _size_against_speed, _memory_against_context
    return [plot for plot in (make(variants) for make in makers) if plot.series]


@cache
def templates() -> Environment:
    """Loads the templates of this folder, in which every value is escaped."""
    loader = PackageLoader("modelkiln.reports", "")
    return Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)


def render_plot(plot: Plot) -> str:
    """Draws a plot as an SVG element, which also stands alone as a file."""
    template = templates().get_template("plot.svg.jinja")
    return printable(template.render(plot=plot, width=WIDTH, height=HEIGHT))
