"""Shortens long lists of names, and long texts, for a message."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

_INDEX = re.compile(r"(?<=\.)\d+(?=\.)")


def name_pattern(name: str) -> str:
    return _INDEX.sub("*", name)


def grouped(names: Iterable[str], most: int = 6) -> str:
    """Lists names briefly: those that differ only in an index become a pattern and a count."""
    groups = defaultdict(list)
    for name in sorted(names):
        groups[name_pattern(name)].append(name)
    parts = [
        ", ".join(members) if len(members) < 3 else f"{pattern} (x{len(members)})"
        for pattern, members in groups.items()
    ]
    return truncated_list(parts, most)


def truncated_list(items: Sequence[str], most: int = 4, separator: str = ", ") -> str:
    more = [f"and {len(items) - most} more"] if len(items) > most else []
    return separator.join([*items[:most], *more])


def shown(text: str, most: int = 240) -> str:
    """Quotes a prompt or a reply on one line, leaving out its middle if it is long."""
    line, half = " ".join(text.split()), most // 2
    return repr(line if len(line) <= most else f"{line[:half]} ... {line[-half:]}")
