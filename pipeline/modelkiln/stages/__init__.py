"""The cache and the child processes that every slow step runs through."""

from importlib.resources import files
from pathlib import Path

PACKAGE_FOLDERS = [Path(str(files(name))) for name in ("modelkiln", "modelkiln_serve")]
"""The folders of this copy of modelkiln. Keys hold their digest, and children import from them."""
