"""Other versions of transformers, for the models that the installed one does not suit.

optimum-intel converts each architecture only within a range of versions, and a new architecture
is known only to a new version. So a job can get another one first on its path. Each is a
pure-Python wheel, pinned by its digest.
"""

import re
import zipfile
from importlib.metadata import version
from pathlib import Path

from packaging.version import Version

from modelkiln.stages.cache import cached_folder
from modelkiln.stages.package_index import download_archive
from modelkiln_serve.common.errors import MachineError

# In order of preference.
PINNED = {
    "5.0.0": "587086f249ce64c817213cf36afdb318d087f790723e9b3d4500b97832afd52d",
    "5.2.0": "9ecaf243dc45bee11a7d93f8caf03746accc0cb069181bbf4ad8566c53e854b4",
    "5.15.1": "b7cdf238ff583e3a58dbc7fa34da1aaf091ce063141f65a30538160bd5afe93f",
    "5.10.4": "8c5b99b141b53619435a76629b0284f04d27ff46d788b463fc0ecb23b8ff130e",
    "4.57.6": "4c9e9de11333ddfe5114bc872c9f370509198acf0b87a832a0ab9458e2bd0550",
    "4.53.3": "5aba81c92095806b6baf12df35d756cf23b66c356975fb2a7fa9e536138d7c75",
}
NEWEST = max(PINNED, key=Version)
# The installed version would be a wrong reference for these, and the newest is right. It scales
# Nemotron-H's `out_proj` down as it loads it, and does not interleave GLM's RoPE.
MENDED_IN_NEWEST = frozenset({"nemotron_h", "glm_moe_dsa"})
_HUB_OF_VERSION_4 = "0.36.2", "48f0c8eac16145dfce371e9d2d7772854a4f591bcb56c9cf548accf531d54270"


def source_versions() -> list[str]:
    """Lists the versions that can run a source: the installed one, then the newest first."""
    pinned = (release for release in PINNED if Version(release).major >= 5)
    return list(dict.fromkeys([version("transformers"), *sorted(pinned, key=Version)[::-1]]))


def suitable_version(oldest: str | None, newest: str | None, preferred: str) -> str | None:
    """Returns the preferred version if it is in this range, or else the first pinned one in it."""
    return next(
        (
            candidate
            for candidate in (preferred, *PINNED)
            if Version(oldest or "0") <= Version(candidate) <= Version(newest or candidate)
        ),
        None,
    )


def _unpack(project: str, release: str, sha256: str, folder: Path) -> None:
    wheel = folder / f"{project.replace('-', '_')}-{release}-py3-none-any.whl"
    try:
        download_archive(project, wheel.name, sha256, wheel)
    except MachineError as error:
        remedy = "for a machine with no index, copy the cache after `modelkiln prefetch`"
        raise MachineError(f"{error}; {remedy}") from error
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    wheel.unlink()


def module_paths(wanted: str) -> list[Path]:
    """Returns the folders that make a job import this version, downloading it if needed."""
    if wanted == version("transformers"):
        return []

    def fill(folder: Path) -> None:
        _unpack("transformers", wanted, PINNED[wanted], folder)
        if Version(wanted).major == 4:
            _unpack("huggingface-hub", *_HUB_OF_VERSION_4, folder)
            # Version 4 only traces graphs here, so the tokenizers that it asks for need not match.
            table = folder / "transformers" / "dependency_versions_table.py"
            table.write_text(re.sub(r'"tokenizers>[^"]*"', '"tokenizers"', table.read_text()))

    return [cached_folder("transformers", wanted, fill)]
