"""Types that several verbs take."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

Place = str | PathLike[str]
Settings = Mapping[str, Any] | None
