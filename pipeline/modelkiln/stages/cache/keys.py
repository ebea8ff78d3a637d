"""A stage's key: a digest of all that its result depends on."""

import hashlib
import json
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from modelkiln.common.packages import PACKAGE_FOLDERS
from modelkiln_serve.model.digest import file_sha256


def key_of(*inputs: object) -> str:
    """A path among the inputs stands for its file's bytes and kind. modelkiln's code counts too."""
    text = json.dumps([_own_code(), inputs], default=_plain, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _plain(value: object) -> object:
    if isinstance(value, Path):
        return file_sha256(value), value.suffix.lower()
    raise TypeError(f"a {type(value).__name__} cannot be part of a key")


@cache
def _own_code() -> str:
    digest = hashlib.sha256()
    for package in PACKAGE_FOLDERS:
        for file in sorted(package.rglob("*.*")):
            if file.suffix in (".py", ".json", ".txt"):
                digest.update(file.read_bytes())
    return digest.hexdigest()


@cache
def installed(*names: str) -> dict[str, str]:
    """Tells builds of packages apart, as a version does not: llama.cpp is compiled on the spot."""
    return {name: _build_of(name) for name in names}


def _build_of(name: str) -> str:
    try:
        package = distribution(name)
    except PackageNotFoundError:
        return "absent"
    # Scripts hold their environment's path, and bytecode is listed only by some installers.
    lines = (package.read_text("RECORD") or package.version).splitlines()
    own = (line for line in lines if not line.startswith("..") and "__pycache__" not in line)
    return hashlib.sha256("".join(own).encode()).hexdigest()
