"""Records where the images of a prompt lie among its tokens."""

from typing import NamedTuple

from modelkiln_serve.engines.base import Image


class Tile(NamedTuple):
    image: Image
    chunk: int
    """Its place among the chunks that mtmd makes of the image."""
    tokens: int
    positions: int
    """Fewer than its tokens where positions have two dimensions (Qwen-VL)."""


class Tiles(dict[int, Tile]):
    """Maps the index of each tile's first token to it. An `index` below is never inside a tile."""

    def position(self, index: int) -> int:
        before = (tile for start, tile in self.items() if start < index)
        return index - sum(tile.tokens - tile.positions for tile in before)

    def text_ahead(self, index: int, limit: int) -> int:
        """Counts the tokens from `index` to the next tile, up to `limit`."""
        return min([limit, *(start - index for start in self if start >= index)])


class TiledPrompt(list[int]):
    def __init__(self) -> None:
        self.tiles = Tiles()
