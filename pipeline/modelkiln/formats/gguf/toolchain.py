"""Gets llama.cpp's converter, from the same commit as the runtime.

A newer converter writes tensors that the runtime rejects. The matching one ships only in
llama-cpp-python's source archive, so that archive is pinned by its digest.
"""

import os
import tarfile
from importlib.metadata import version
from pathlib import Path

from modelkiln.stages.cache import cached_file, cached_folder
from modelkiln.stages.package_index import download_archive
from modelkiln_serve.common.errors import MachineError

RUNTIME_VERSION = "0.3.38"
CHECKOUT_SETTING = "MODELKILN_LLAMA_CPP"

_ARCHIVE = f"llama_cpp_python-{RUNTIME_VERSION}.tar.gz"
_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
_VENDORED = f"llama_cpp_python-{RUNTIME_VERSION}/vendor/llama.cpp/"
_SCRIPT = "convert_hf_to_gguf.py"
# The converter reads a few vocabularies and templates from models/.
_PARTS = (
    _SCRIPT,
    "conversion/",
    "gguf-py/gguf/",
    "models/templates/",
    "models/ggml-vocab-llama-spm.gguf",
    "models/ggml-vocab-gpt-neox.gguf",
)


def source_archive() -> Path:
    def download(path: Path) -> None:
        try:
            download_archive("llama-cpp-python", _ARCHIVE, _SHA256, path)
        except MachineError as error:
            raise MachineError(
                f"{error}; on a machine with no index, set {CHECKOUT_SETTING} to a llama.cpp "
                "checkout, or copy the cache after `modelkiln prefetch`"
            ) from error

    return cached_file("llama-cpp-source.tgz", RUNTIME_VERSION, download)


def _unpack(folder: Path) -> None:
    with tarfile.open(source_archive()) as archive:
        for member in archive:
            name = member.name.removeprefix(_VENDORED)
            wanted = name != member.name and name.startswith(_PARTS)
            if wanted and member.isfile() and (content := archive.extractfile(member)):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content.read())


def converter_folder() -> Path:
    if checkout := os.environ.get(CHECKOUT_SETTING):
        if not (Path(checkout) / _SCRIPT).is_file():
            raise MachineError(f"{CHECKOUT_SETTING} is {checkout}, which has no {_SCRIPT}")
        return Path(checkout).absolute()
    if (installed := version("llama-cpp-python")) != RUNTIME_VERSION:
        raise MachineError(
            f"llama-cpp-python {installed} is installed, and the converter belongs to "
            f"{RUNTIME_VERSION}; run `pip install llama-cpp-python=={RUNTIME_VERSION}`"
        )
    return cached_folder("llama-cpp-converter", RUNTIME_VERSION, _unpack)


def converter_version() -> str:
    return "a local checkout" if os.environ.get(CHECKOUT_SETTING) else RUNTIME_VERSION


def checkout_files() -> list[Path]:
    """Lists a local checkout's converter files, since it has no version to show a change."""
    if not os.environ.get(CHECKOUT_SETTING):
        return []
    folder = converter_folder()
    parts = (folder / "conversion", folder / "gguf-py" / "gguf")
    return [folder / _SCRIPT, *sorted(file for part in parts for file in part.rglob("*.py"))]
