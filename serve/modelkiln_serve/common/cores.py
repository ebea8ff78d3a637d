"""Counts the cores to compute on. More threads than cores makes decoding many times slower."""

import math
import os
from pathlib import Path

import psutil

_CGROUP_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> int:
    """Counts the physical cores, within this process's affinity and its container's CPU quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    try:
        quota, period = _CGROUP_QUOTA.read_text(encoding="ascii").split()
        limits.append(math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        pass  # No cgroup, or the quota is "max".
    return min(limits)
