"""Joins a query and a document as the source's tokenizer does.

A tokenizer IR takes one text and gives no token types, so the layout is read from tokenizer.json.
"""

from pathlib import Path
from typing import Any

from modelkiln_serve.common.documents import read_json
from modelkiln_serve.common.errors import GateError
from modelkiln_serve.engines.encoder import Input

# Special tokens, or "A" or "B" for a text; and their token type.
_Piece = tuple[list[int] | str, int]


class PairLayout:
    """The order of a reranker's special tokens and two texts, with the token type of each."""

    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        if not path.is_file():
            raise GateError(f"{path} is missing, and a rerank model needs it; export it again")
        self._pieces = _pieces(read_json(path).get("post_processor") or {}) or [("A", 0), ("B", 1)]

    def join(self, first: list[int], second: list[int]) -> Input:
        texts = {"A": first, "B": second}
        ids: list[int] = []
        types: list[int] = []
        for piece, kind in self._pieces:
            tokens = texts[piece] if isinstance(piece, str) else piece
            ids += tokens
            types += [kind] * len(tokens)
        return Input(ids, types)


def _pieces(processor: dict[str, Any]) -> list[_Piece]:
    """Reads a pair's layout from a post-processor. It is empty if that adds no tokens."""
    kind = processor.get("type")
    if kind == "Sequence":
        return next(filter(None, map(_pieces, processor["processors"])), [])
    if kind == "TemplateProcessing":
        pieces: list[_Piece] = []
        for entry in processor["pair"]:
            if token := entry.get("SpecialToken"):
                pieces.append((processor["special_tokens"][token["id"]]["ids"], token["type_id"]))
            else:
                pieces.append((entry["Sequence"]["id"], entry["Sequence"]["type_id"]))
        return pieces
    if kind in ("BertProcessing", "RobertaProcessing"):
        start, end = [processor["cls"][1]], [processor["sep"][1]]
        if kind == "BertProcessing":
            return [(start, 0), ("A", 0), (end, 0), ("B", 1), (end, 1)]
        return [(start, 0), ("A", 0), (end + end, 0), ("B", 0), (end, 0)]
    return []
