"""Counts the tokens that GenAI will make of an image, which it reports only after a request."""

import math
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from modelkiln_serve.common.documents import read_optional_json

# These scale every image to one size.
_FIXED_SIZE = ("llava", "gemma3")
# These keep an image's resolution, so a trial run of a large one could exhaust the memory.
_NATIVE_SIZE = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe")

Counter = Callable[[int, int], int]


def image_counter(folder: Path, model_type: str, measure: Counter) -> Counter:
    """Returns a function from an image's width and height to its number of tokens.

    `measure` finds that number by encoding a blank image of the size.
    """
    if model_type in _NATIVE_SIZE:
        return _grid_counter(folder)
    remembered = lru_cache(maxsize=4096)(measure)
    return (lambda *_: remembered(64, 64)) if model_type in _FIXED_SIZE else remembered


def _grid_counter(folder: Path) -> Counter:
    """Returns a counter that repeats the arithmetic by which GenAI resizes Qwen-VL's images."""
    config = read_optional_json(folder / "preprocessor_config.json")
    size = config.get("size") or {}
    side = config.get("patch_size", 14) * config.get("merge_size", 2)
    fewest = config.get("min_pixels") or size.get("shortest_edge") or 56 * 56
    most = config.get("max_pixels") or size.get("longest_edge") or 28 * 28 * 1280

    def count(width: int, height: int) -> int:
        # Unlike Python's `round`, GenAI rounds a half up.
        cells: int = math.floor(width / side + 0.5) * math.floor(height / side + 0.5)
        if cells * side**2 > most:
            scale = math.sqrt(width * height / most)
            cells = math.floor(width / scale / side) * math.floor(height / scale / side)
        elif cells * side**2 < fewest:
            scale = math.sqrt(fewest / (width * height))
            cells = math.ceil(width * scale / side) * math.ceil(height * scale / side)
        return cells + 2  # The tokens that open and close an image.

    return count
