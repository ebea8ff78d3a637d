"""A stage's key: a digest of all that its result depends on."""

import hashlib
import json
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from modelkiln.stages.cache.code import all_code, code_of
from modelkiln_serve.model.digest import file_sha256

# The module that makes each kind of result. Any other kind, such as a gate's, depends on all code.
MAKERS = {
    "blueprint": "modelkiln.source.describe",
    "repairs": "modelkiln.source.normalise",
    "merged": "modelkiln.source.adapter",
    **dict.fromkeys(("unpickled", "normalised"), "modelkiln.source.fetch"),
    **dict.fromkeys(("reference", "scores", "replies", "steps"), "modelkiln.source.stages"),
    "calibration": "modelkiln.flow.calibration_text",
    # For the rest, the stage's inputs hold the code digest of the format in question.
    **dict.fromkeys(("conversions", "imatrix"), "modelkiln.formats.base"),
    "weights": "modelkiln.flow.weights",
}


def key_of(inputs: object, kind: str = "", code: str | None = None) -> str:
    """Returns a cache key: a digest of the inputs and of the code that makes the result.

    A path among the inputs stands for its file's bytes and suffix. `code` is the digest of that
    code, for a kind that many modules make.
    """
    code = code or (code_of(MAKERS[kind], "modelkiln.formats") if kind in MAKERS else all_code())
    text = json.dumps([code, inputs], default=_plain, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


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
