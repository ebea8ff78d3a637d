"""The export pipeline. Internal: the public API is the `modelkiln` module."""

import serve  # noqa: F401  (importing it switches the libraries' telemetry off)
