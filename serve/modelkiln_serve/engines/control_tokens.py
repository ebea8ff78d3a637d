"""Encodes the text of a control token as plain text, with any runtime's tokenizer.

A `CUT` inside that text makes its two sides be tokenized apart. It stands where a word ends, and
tokenizers split there anyway, so the ids are those of transformers' `split_special_tokens`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache, lru_cache
from itertools import pairwise
from typing import Protocol

CUT = "\udfff"
"""Half a surrogate pair, which no request can hold, and so no client can forge."""

# Role markers such as DeepSeek's are not flagged as special.
_BARRED = re.compile(r"<[|｜]\S+>|<\S+[|｜]>")
_WORD_END = re.compile(r"(?<=[^\W\d_])[\W\d_]")


class Encode(Protocol):
    def __call__(self, text: str, *, add_special: bool) -> list[int]: ...


def is_control_token(text: str, *, special: bool) -> bool:
    """Tells whether a token is markup that only a template may write.

    A plain word or a single character does not count, since it cannot be cut.
    """
    is_markup = special or bool(_BARRED.fullmatch(text))
    return is_markup and len(text.strip()) > 1 and not text.isalnum()


def with_cuts(text: str, tokens: frozenset[str], starts: Iterable[int] | None = None) -> str:
    """Puts a `CUT` into each of these tokens in a text, or only those that begin at `starts`."""
    by_start = _by_start(tokens)
    if starts is None:
        firsts = "|".join({re.escape(start[0]) for start in by_start})
        starts = (found.start() for found in re.finditer(firsts, text)) if firsts else ()
    places = {
        start + (word_end.start() if (word_end := _WORD_END.search(token)) else 1)
        for start in starts
        if text.startswith(candidates := by_start.get(text[start : start + 2], ()), start)
        for token in candidates
        if text.startswith(token, start)
    }
    borders = [0, *sorted(places), len(text)]
    return CUT.join(text[start:end] for start, end in pairwise(borders))


@lru_cache(maxsize=64)
def _by_start(tokens: frozenset[str]) -> dict[str, tuple[str, ...]]:
    groups = defaultdict(list)
    for token in tokens:
        groups[token[:2]].append(token)
    return {start: tuple(group) for start, group in groups.items()}


def encode_with_cuts(encode: Encode, text: str, *, add_special: bool) -> list[int]:
    """Tokenizes the pieces between cuts one by one."""
    if CUT not in text:
        return encode(text, add_special=add_special)
    anchor, (first, *others) = encode("a", add_special=False), text.split(CUT)

    @cache
    def continued(piece: str) -> list[int]:
        # Behind a word, a piece does not get the space that SentencePiece puts before a text.
        ids = encode(f"a{piece}", add_special=False)
        is_apart = ids[: len(anchor)] == anchor
        return ids[len(anchor) :] if is_apart else encode(piece, add_special=False)

    ids = encode(first, add_special=False) if first else []
    ids += (token for piece in others for token in continued(piece))
    if not add_special:
        return ids
    framed = encode("a", add_special=True)
    start = framed.index(anchor[0])
    return [*framed[:start], *ids, *framed[start + len(anchor) :]]
