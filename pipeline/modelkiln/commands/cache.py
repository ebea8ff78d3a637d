"""`cache` shows the cache by kind, and prunes it."""

import math
from datetime import datetime
from typing import cast

from modelkiln.reports.report import Report
from modelkiln.stages.cache import pruning
from modelkiln.stages.cache.entries import cache_dir
from modelkiln_serve.common.errors import InputError
from modelkiln_serve.common.sizes import format_size, parse_size


def cache(
    *,
    prune: bool = False,
    max_size: int | str | None = None,
    older_than: float | None = None,
    toolchains: bool = False,
) -> Report:
    """Reports what the cache holds, in the report's `cache`.

    `prune` first removes every result and kept log that no running command uses. With `max_size` or
    `older_than` (days unused), it removes only as much as they ask. Toolchains have to be
    downloaded again, so they go only with `toolchains`.
    """
    if not prune and (max_size is not None or older_than is not None or toolchains):
        raise InputError("--max-size, --older-than and --toolchains need --prune")
    if older_than is not None and not older_than >= 0:
        raise InputError(f"--older-than takes a number of days, not {older_than}")
    try:
        keep = cast(int, parse_size(max_size)) if max_size else 0
    except ValueError as error:
        raise InputError(f"--max-size: {error}") from error
    removed = []
    if prune:
        by_age_only = older_than is not None and max_size is None
        removed = pruning.prune(
            pruning.list_entries(toolchains),
            math.inf if by_age_only else keep,
            math.inf if older_than is None else older_than,
            strict=True,
        )
    return _describe(pruning.list_entries(), removed if prune else None)


def _describe(entries: list[pruning.Entry], removed: list[pruning.Entry] | None) -> Report:
    kinds, lines, limit = {}, [], pruning.size_limit()
    for kind in sorted({entry.kind for entry in entries}):
        own = [entry for entry in entries if entry.kind == kind]
        size, used = sum(entry.size for entry in own), datetime.fromtimestamp(own[-1].used)
        kinds[kind] = {"entries": len(own), "bytes": size, "last_used": used.astimezone()}
        lines.append(f"{kind:<20}{len(own):>5}{format_size(size):>11}  last used {used:%F %R}")
    total, freed = (sum(entry.size for entry in some) for some in (entries, removed or []))
    if removed is not None:
        lines.append(f"Removed {len(removed)} entries, {format_size(freed)}")
    lines.append(
        f"{format_size(total)} in {cache_dir()}; an export trims the results to "
        f"{format_size(limit)} ({pruning.LIMIT_SETTING})"
    )
    figures = {"path": cache_dir(), "bytes": total, "limit_bytes": limit, "freed_bytes": freed}
    return Report(cache=figures | {"kinds": kinds}, lines=lines)
