"""Finds how much memory this machine gives a process, container limits included."""

from pathlib import Path

import psutil


def container_limit(root: Path = Path("/")) -> int | None:
    """Returns the lowest cgroup (v1 or v2) memory limit on this process or a group above it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return None
    limits = []
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"
        inside = Path(group.lstrip("/"))
        for folder in (inside, *inside.parents):
            file = mount / folder / file_name
            if file.is_file() and (text := file.read_text().strip()).isdigit():
                limits.append(int(text))
    return min(limits, default=None)


def host_memory() -> int:
    total: int = psutil.virtual_memory().total
    return min(total, container_limit() or total)
