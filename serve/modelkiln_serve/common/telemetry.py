"""Keeps libraries from reporting usage, without changing the calling program's environment."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

TELEMETRY_OFF = {
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # `datasets` reports each load to a server, even that of a local file.
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_XET_TELEMETRY_ENABLED": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}


@contextmanager
def telemetry_off() -> Iterator[None]:
    """Sets the telemetry opt-outs that are unset, for the length of the block.

    Use it around the import or the call at which a library reads its setting.
    """
    unset = TELEMETRY_OFF.keys() - os.environ.keys()
    os.environ.update({name: TELEMETRY_OFF[name] for name in unset})
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)
