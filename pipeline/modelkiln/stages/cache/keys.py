"""Computes a stage's key, which is a digest of all that its result depends on."""

import hashlib
import json
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from modelkiln.stages import PACKAGE_FOLDERS
from modelkiln_serve.model.digest import file_sha256

# The costly kinds of result that lead up to a target's weights, or come from the source alone.
_EARLY_KINDS = {
    *("blueprint", "repairs", "merged", "unpickled", "normalised", "steps"),
    *("reference", "scores", "replies", "calibration", "conversions", "imatrix", "weights"),
}
# No code in these folders takes part in making them, which tests/stages/test_upgrades.py checks.
LATE_FOLDERS = (
    *("modelkiln/cli/", "modelkiln/commands/", "modelkiln/kubernetes/", "modelkiln/cluster/"),
    *("modelkiln/gates/", "modelkiln/destinations/", "modelkiln/reports/"),
    *("modelkiln_serve/api/", "modelkiln_serve/worker/"),
)


def key_of(inputs: object, kind: str = "") -> str:
    """Returns a cache key: a digest of the inputs, and of the code that can change this kind."""
    return digest_of([_code_digest(LATE_FOLDERS if kind in _EARLY_KINDS else ()), inputs])


def digest_of(value: object) -> str:
    """Hashes a JSON value, in which a path stands for its file's bytes and suffix."""
    text = json.dumps(value, default=_plain, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@cache
def _code_digest(without: tuple[str, ...]) -> str:
    """Hashes every file of modelkiln's two packages, except those in these folders."""
    return digest_of([each for each in _own_files() if not each[0].startswith(without)])


@cache
def _own_files() -> list[tuple[str, str]]:
    """Lists modelkiln's source and data files by name, each with its SHA-256."""
    return sorted(
        (file.relative_to(package.parent).as_posix(), hashlib.sha256(file.read_bytes()).hexdigest())
        for package in PACKAGE_FOLDERS
        for file in package.rglob("*")
        if file.parent.name != "__pycache__" and file.is_file()
    )


def _plain(value: object) -> object:
    if isinstance(value, Path):
        return file_sha256(value), value.suffix.lower()
    raise TypeError(f"a {type(value).__name__} cannot be part of a key")


@cache
def installed(*names: str) -> dict[str, str]:
    """Returns a fingerprint of each package's installed build.

    A version would not tell builds apart, since llama.cpp is compiled on installation.
    """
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
