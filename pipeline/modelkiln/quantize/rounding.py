"""Rounds one group of weights under each candidate scale, with error feedback, in compiled loops.

Rows are independent, so the innermost loops run over a tile of them in vector registers. Values
are in units of their row's scale. Numba compiles the loops once on each machine, and again when
this file changes, so all that they depend on is defined here.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])
Floats = NDArray[np.float32]

VECTOR = 8
"""A codebook stores the signs of this many neighbours together."""
TILE = 128
"""Rows are rounded this many at a time, so that a group's errors stay in the first-level cache."""
_ZERO, _ONE, _HUGE = np.float32(0), np.float32(1), np.float32(3e38)
# No codebook has more than 1,024 entries.
_INDEX_BITS = 1023


class Grid(NamedTuple):
    """The levels that a layout can store: by default, the whole numbers in a range."""

    lowest: np.float32
    highest: np.float32
    table: Floats = np.zeros(0, np.float32)
    """For uneven levels, the nearest one to each half of a unit. Zero is at its middle."""
    entries: Floats = np.zeros((0, 0), np.float32)
    """For a codebook, [width, entries]: the magnitudes that 4 or 8 neighbours can have together."""
    even_signs: bool = False
    """Whether a vector's last sign is not stored, so that negative ones come in pairs."""


def _compiled(function: F) -> F:
    options = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "nnan", "nsz"}}
    try:
        return cast(F, numba.njit(function, cache=True, **options))
    except RuntimeError:
        # Numba refuses to cache where neither the package nor the user's home can be written to.
        return cast(F, numba.njit(function, **options))


@_compiled
def _round_on_grid(errors: Floats, levels: Floats, feedback: Floats, grid: Grid) -> None:
    """Rounds the weights in `errors` [group, tile] in order, and leaves their errors there."""
    lowest, highest, table = grid.lowest, grid.highest, grid.table
    middle, last = np.float32(len(table) // 2), np.uint32(len(table) - 1)
    for column in range(len(errors)):
        target = levels[column]
        for row in range(TILE):
            target[row] = errors[column, row]
        # Four at once save loads and stores. A column's share of its own error is zero.
        for i in range(0, column, 4):
            j, k, m = min(i + 1, column), min(i + 2, column), min(i + 3, column)
            a, b = feedback[column, i], feedback[column, j]
            c, d = feedback[column, k], feedback[column, m]
            for row in range(TILE):
                value = target[row] - a * errors[i, row] - b * errors[j, row]
                target[row] = value - c * errors[k, row] - d * errors[m, row]
        if len(table):
            for row in range(TILE):
                value = target[row]
                place = np.uint32(min(max(value + value + middle, _ZERO), middle + middle))
                target[row] = level = table[min(place, last)]
                errors[column, row] = value - level
        else:
            for row in range(TILE):
                value = target[row]
                target[row] = level = min(max(np.rint(value), lowest), highest)
                errors[column, row] = value - level


@_compiled
def _set_signs(targets: Floats, importance: Floats, is_even: bool, signs: Floats) -> None:
    """Gives a vector's weights their signs. An odd count is mended where that costs least."""
    for row in range(TILE):
        parity, cheapest = _ONE, 0
        least = importance[0] * abs(targets[0, row])
        for column in range(VECTOR):
            signs[column, row] = -_ONE if targets[column, row] < 0 else _ONE
            parity *= signs[column, row]
            cost = importance[column] * abs(targets[column, row])
            cheapest = column if cost < least else cheapest
            least = min(cost, least)
        if is_even:
            signs[cheapest, row] *= parity


@_compiled
def _set_entries(targets: Floats, importance: Floats, entries: Floats, levels: Floats) -> None:
    """Multiplies the signs in `levels` by the codebook's entries of least weighted error.

    For importance c and magnitudes w, an entry g has the error c . g^2 - 2 (c w) . g + c . w^2.
    """
    width, count = entries.shape
    sizes, pulls = np.zeros(count, np.float32), np.zeros(VECTOR, np.float32)
    for column in range(width):
        for i in range(count):
            sizes[i] += importance[column] * entries[column, i] * entries[column, i]
    for row in range(TILE):
        own, least = _ZERO, np.int32(2**31 - 1)
        for column in range(width):
            pull = importance[column] * targets[column, row]
            pulls[column] = (pull + pull) * levels[column, row]
            own += pull * targets[column, row]
        a, b, c, d = pulls[0], pulls[1], pulls[2], pulls[3]
        e, f, g, h = pulls[4], pulls[5], pulls[6], pulls[7]
        for i in range(count):
            error = own + sizes[i] - a * entries[0, i] - b * entries[1, i]
            error = error - c * entries[2, i] - d * entries[3, i]
            if width == VECTOR:
                error = error - e * entries[4, i] - f * entries[5, i]
                error = error - g * entries[6, i] - h * entries[7, i]
            # Positive floats sort as their bits do, so the lowest bits can carry the index.
            least = min(least, np.int32(np.float32(error).view(np.int32) & ~_INDEX_BITS | i))
        for column in range(width):
            levels[column, row] *= entries[column, least & _INDEX_BITS]


@_compiled
def _take_on(errors: Floats, feedback: Floats, column: int, first: int, end: int) -> None:
    """Makes a column take on its shares of the errors from `first` to `end`."""
    for i in range(first, end):
        share = feedback[column, i]
        for row in range(errors.shape[1]):
            errors[column, row] -= share * errors[i, row]


@_compiled
def _round_in_codebook(
    errors: Floats, levels: Floats, feedback: Floats, grid: Grid, costs: Floats
) -> None:
    """Does the work of `_round_on_grid` for a codebook, a vector at a time."""
    width = len(grid.entries)
    for start in range(0, len(errors), VECTOR):
        end, importance = start + VECTOR, np.zeros(VECTOR, np.float32)
        # A weight's error also reaches the rest of its vector, which cannot make up for it.
        reached = np.eye(VECTOR, dtype=np.float32)
        for column in range(VECTOR):
            _take_on(errors, feedback, start + column, 0, start)
            for i in range(column):
                for each in range(VECTOR):
                    reached[column, each] -= feedback[start + column, start + i] * reached[i, each]
            for each in range(VECTOR):
                importance[each] += costs[start + column] * reached[column, each] ** 2
        targets, found = errors[start:end], levels[start:end]
        _set_signs(targets, importance, grid.even_signs, found)
        for first in range(0, VECTOR, width):
            part = slice(first, first + width)
            _set_entries(targets[part], importance[part], grid.entries, found[part])
        for column in range(start, end):
            _take_on(errors, feedback, column, start, column)
            for row in range(TILE):
                errors[column, row] -= levels[column, row]


@_compiled
def _search(
    grid: Grid,
    weights: Floats,
    feedback: Floats,
    costs: Floats,
    scales: Floats,
    offsets: Floats,
    by_row: Floats,
    by_weight: Floats,
    chosen: Floats,
    rounded: Floats,
) -> None:
    """Fills `chosen` with the scales and offsets, and `rounded` with the levels and errors.

    `by_row` and `by_weight` are room to work on one tile.
    """
    size, count = len(weights), len(scales)
    scale, offset, steps, losses, least = by_row[0], by_row[1], by_row[2], by_row[3], by_row[4]
    tile, levels, errors = by_weight[0], by_weight[1], by_weight[2]
    for start in range(0, weights.shape[1], TILE):
        best_scale, best_offset = chosen[0, start:], chosen[1, start:]
        for column in range(size):
            source = weights[column, start:]
            for row in range(TILE):
                tile[column, row] = source[row]
        # The last turn repeats the best candidate, to have its levels and errors.
        for turn in range(count + 1 if count > 1 else 1):
            tried_scale = scales[turn, start:] if turn < count else best_scale
            tried_offset = offsets[turn, start:] if turn < count else best_offset
            for row in range(TILE):
                scale[row], offset[row] = tried_scale[row], tried_offset[row]
            for row in range(TILE):
                steps[row] = _ONE / scale[row] if scale[row] else _ZERO
                losses[row] = 0
            for column in range(size):
                for row in range(TILE):
                    errors[column, row] = (tile[column, row] - offset[row]) * steps[row]
            if len(grid.entries):
                _round_in_codebook(errors, levels, feedback, grid, costs)
            else:
                _round_on_grid(errors, levels, feedback, grid)
            for column in range(size):
                cost = costs[column]
                for row in range(TILE):
                    losses[row] += cost * errors[column, row] * errors[column, row]
            for row in range(TILE):
                # Under a scale of zero the errors above are zero, whatever the weights were.
                loss = losses[row] * scale[row] * scale[row] if scale[row] else _HUGE
                if not turn or loss < least[row]:
                    least[row], best_scale[row], best_offset[row] = loss, scale[row], offset[row]
        for column in range(size):
            level, error = rounded[0, column, start:], rounded[1, column, start:]
            for row in range(TILE):
                level[row], error[row] = levels[column, row], errors[column, row] * best_scale[row]


def round_group(
    weights: Tensor, feedback: Tensor, costs: Tensor, scales: Tensor, offsets: Tensor, grid: Grid
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Rounds weights [group, rows] under each candidate [candidates, rows], and keeps the best.

    `feedback` and `costs` are those of `ErrorFeedback`, and the rows are whole tiles. Judging a
    scale by the loss after feedback finds those that happen to put the weights close to levels.

    Returns the levels [group, rows], each row's scale and offset, and the errors [group, rows].
    """
    size, rows = weights.shape
    # The compiled loops do not check their bounds.
    assert rows % TILE == 0 and scales.shape == offsets.shape == (len(scales), rows)
    assert size % VECTOR == 0 or not len(grid.entries)
    given = weights, feedback.tril(-1), costs, scales, offsets
    # Unlike Numba's, torch's memory is aligned for the widest registers.
    room = torch.empty(5, TILE), torch.empty(3, size, TILE)
    chosen, rounded = torch.empty(2, rows), torch.empty(2, size, rows)
    _search(grid, *(each.contiguous().numpy() for each in (*given, *room, chosen, rounded)))
    return rounded[0], chosen[0], chosen[1], rounded[1]
