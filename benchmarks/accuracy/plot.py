"""A small SVG of size against KL, with no plotting library."""

import math
from typing import NamedTuple
from xml.sax.saxutils import escape

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 680, 420, 60, 20, 40, 45
_COLOURS = {True: "#0b6bcb", False: "#8a4b08"}
_KL_MARKS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)
_LINE = 11


class Point(NamedTuple):
    label: str
    megabytes: float
    kl: float
    ours: bool


def _text(x: float, y: float, text: str, anchor: str = "start", colour: str = "#333") -> str:
    place = f'x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"'
    return f'<text {place} fill="{colour}">{escape(text)}</text>'


def plot(title: str, points: list[Point]) -> str:
    sizes, kls = [point.megabytes for point in points], [point.kl for point in points]
    left, right, low, high = min(sizes) * 0.97, max(sizes) * 1.08, min(kls) / 1.3, max(kls) * 1.3
    floor = _HEIGHT - _BOTTOM

    def x(megabytes: float) -> float:
        return _LEFT + (megabytes - left) / (right - left) * (_WIDTH - _LEFT - _RIGHT)

    def y(kl: float) -> float:
        return floor - math.log(kl / low) / math.log(high / low) * (floor - _TOP)

    parts = [
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>',
        _text(_LEFT, 22, f"{title}: KL from the source on prose (log scale; lower is better)"),
        _text(_WIDTH - _RIGHT, 22, "● modelkiln", "end", _COLOURS[True]),
        _text(_WIDTH - _RIGHT - 80, 22, "○ stock", "end", _COLOURS[False]),
        _text(_WIDTH / 2, _HEIGHT - 8, "weight files, MB", "middle"),
    ]
    for kl in (mark for mark in _KL_MARKS if low <= mark <= high):
        parts.append(f'<path d="M{_LEFT} {y(kl):.0f}H{_WIDTH - _RIGHT}" stroke="#ddd"/>')
        parts.append(_text(_LEFT - 6, y(kl) + 4, f"{kl:g}", "end"))
    step = 5 * math.ceil((right - left) / 50)
    for size in range(math.ceil(left / step) * step, int(right) + 1, step):
        parts.append(f'<path d="M{x(size):.0f} {_TOP}V{floor}" stroke="#eee"/>')
        parts.append(_text(x(size), floor + 16, str(size), "middle"))
    labels: list[tuple[float, float]] = []
    for point in sorted(points, key=lambda point: -point.kl):
        across, down, colour = x(point.megabytes), y(point.kl), _COLOURS[point.ours]
        paint = f'stroke="{colour}" fill="{colour if point.ours else "white"}"'
        parts.append(f'<circle cx="{across:.0f}" cy="{down:.0f}" r="4" {paint}/>')
        down = max([down, *(taken + _LINE for at, taken in labels if abs(at - across) < 100)])
        labels.append((across, down))
        parts.append(_text(across + 8, down + 4, point.label, colour=colour))
    frame = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="sans-serif" font-size="11"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])
