"""Where this copy of modelkiln's two packages lies."""

from importlib.resources import files
from pathlib import Path

PACKAGE_FOLDERS = [Path(str(files(name))) for name in ("modelkiln", "modelkiln_serve")]
