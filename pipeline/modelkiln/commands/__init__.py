"""The public functions, one verb a file.

Each returns a `Report`, or raises a `KilnError` whose `report` holds what was done by then.
"""

from collections.abc import Mapping
from os import PathLike
from typing import Any

StrPath = str | PathLike[str]
Settings = Mapping[str, Any] | None
"""The values of `--set`, by their dotted keys."""
