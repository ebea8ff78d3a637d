"""The cache folder: toolchains, and the results of stages. Anything in it can be deleted."""

from modelkiln.stages.cache.entries import cache_dir, cached_file, cached_folder, find_entry
from modelkiln.stages.cache.keys import installed, key_of

__all__ = [
    "cache_dir",
    "cached_file",
    "cached_folder",
    "find_entry",
    "installed",
    "key_of",
]
