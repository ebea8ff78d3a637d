"""Real artifacts, exported once a run. Tests that change one work on a copy."""

import os
import shutil
from pathlib import Path

import pytest

import modelkiln
from pipeline.cache import cache_dir, cached_folder
from tests.support.tiny import SMOL, make_tiny_model

TOOLCHAINS = ("llama-cpp-source", "llama-cpp-converter")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Results start from nothing; only the downloaded toolchains are shared with the user's cache.

    MODELKILN_TEST_CACHE names a folder that keeps results and fixtures between runs instead.
    """
    folder = Path(os.environ.get("MODELKILN_TEST_CACHE") or tmp_path_factory.mktemp("cache"))
    folder.mkdir(parents=True, exist_ok=True)
    for name in TOOLCHAINS:
        (cache_dir() / name).mkdir(parents=True, exist_ok=True)
        if not (folder / name).exists():
            (folder / name).symlink_to(cache_dir() / name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MODELKILN_CACHE", str(folder))
        yield folder


def _repository(name, source, quants):
    def export(folder):
        targets = [{"quant": quant} for quant in quants]
        modelkiln.export(source, out=folder / "models", settings={"targets": targets})

    return cached_folder("fixtures", name, export) / "models"


@pytest.fixture(scope="session")
def tiny_source(private_cache):
    return cached_folder("fixtures", "source", lambda f: make_tiny_model(f / "tiny")) / "tiny"


@pytest.fixture(scope="session")
def tiny_repository(tiny_source):
    return _repository("tiny", tiny_source, ["int8", "Q8_0"])


@pytest.fixture(scope="session")
def smol_repository(private_cache):
    return _repository("smol", SMOL, ["int4", "Q4_K_M"])


@pytest.fixture
def source_copy(tiny_source, tmp_path):
    return Path(shutil.copytree(tiny_source, tmp_path / "source" / "tiny"))


@pytest.fixture
def repository_copy(tiny_repository, tmp_path):
    return Path(shutil.copytree(tiny_repository, tmp_path / "models"))
