"""Real artifacts, exported once a run. Tests that change one work on a copy."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

import modelkiln
from modelkiln.stages.cache import cache_dir, cached_folder
from modelkiln.stages.cache.pruning import TOOLCHAINS
from modelkiln_serve.common.telemetry import TELEMETRY_OFF
from tests.support.tiny import CROSS_ENCODER, MINILM, SMOL, SMOLVLM, make_tiny_model
from tests.support.tiny_vision import make_tiny_llava, make_tiny_qwen_vl

# A test that needs one of these is `slow`. Each takes long to export, or runs an outside program.
SLOW_FIXTURES = {
    *("smol_repository", "embedding_repository", "rerank_repository"),
    *("smolvlm_repository", "llava_repository", "qwen_vl_repository", "oci"),
}


def pytest_configure(config):
    """Each parallel worker gets cores of its own: an engine's threads crawl on shared ones."""
    os.environ.update(TELEMETRY_OFF)
    if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        workers = int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) % workers :: workers] or cores)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Results start from nothing; only the downloaded toolchains are shared with the user's cache.

    MODELKILN_TEST_CACHE names a folder that keeps results and fixtures between runs instead.
    """
    base = tmp_path_factory.getbasetemp()
    of_this_run = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    folder = Path(os.environ.get("MODELKILN_TEST_CACHE") or of_this_run / "cache")
    folder.mkdir(parents=True, exist_ok=True)
    for name in TOOLCHAINS:
        (cache_dir() / name).mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (folder / name).symlink_to(cache_dir() / name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MODELKILN_CACHE", str(folder))
        yield folder


def _repository(name, source, quants, skip=()):
    def export(folder):
        # One calibrated file is enough: it takes minutes on one core.
        # The stock Q4_K_M of SmolLM2 loses so many answers that some CPUs could find that clear.
        keys = {"int4": {"effort": "auto"}, "Q4_K_M": {"gates": {"min_recovery": 0}}}
        targets = [{"quant": q, "effort": "fast"} | keys.get(q, {}) for q in quants]
        settings = {"targets": targets} | ({"gates.skip": list(skip)} if skip else {})
        modelkiln.export(source, out=folder / "models", settings=settings)

    return cached_folder("fixtures", name, export) / "models"


def _source(name, make):
    return cached_folder("fixtures", f"{name}-source", lambda folder: make(folder / name)) / name


@pytest.fixture(scope="session")
def tiny_source(private_cache):
    return _source("tiny", make_tiny_model)


@pytest.fixture(scope="session")
def llava_source(private_cache):
    return _source("llava", make_tiny_llava)


@pytest.fixture(scope="session")
def qwen_vl_source(private_cache):
    return _source("qwen-vl", make_tiny_qwen_vl)


@pytest.fixture(scope="session")
def tiny_repository(tiny_source):
    return _repository("tiny", tiny_source, ["int8", "Q8_0"])


@pytest.fixture(scope="session")
def smol_repository(private_cache):
    return _repository("smol", SMOL, ["int4", "Q4_K_M"])


@pytest.fixture(scope="session")
def embedding_repository(private_cache):
    return _repository("embedding", MINILM, ["int8", "Q8_0"])


@pytest.fixture(scope="session")
def rerank_repository(private_cache):
    return _repository("rerank", CROSS_ENCODER, ["int8"])


@pytest.fixture(scope="session")
def smolvlm_repository(private_cache):
    return _repository("smolvlm", SMOLVLM, ["Q8_0"], skip=["tasks"])


@pytest.fixture(scope="session")
def llava_repository(llava_source):
    return _repository("llava", llava_source, ["int8"])


@pytest.fixture(scope="session")
def qwen_vl_repository(qwen_vl_source):
    return _repository("qwen-vl", qwen_vl_source, ["int8", "Q8_0"])


@pytest.fixture
def source_copy(tiny_source, tmp_path):
    return Path(shutil.copytree(tiny_source, tmp_path / "source" / "tiny"))


@pytest.fixture
def repository_copy(tiny_repository, tmp_path):
    return Path(shutil.copytree(tiny_repository, tmp_path / "models"))


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """Marks the tests that need a slow fixture, lets `-m` choose, and then orders the files."""
    for item in items:
        # A parameter may name the fixture, which the test then asks for.
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if SLOW_FIXTURES & {*item.fixturenames, *map(str, parameters)}:
            item.add_marker(pytest.mark.slow)
    yield

    def files_needing(fixture):
        return dict.fromkeys(item.path for item in items if fixture in item.fixturenames)

    # One worker starts on the longest export. Long files keep the others busy meanwhile, and the
    # rest that need it come last.
    needing = files_needing("smol_repository") or files_needing("tiny_repository")
    first = min(needing, key=lambda path: path.name != "test_real_model.py", default=None)
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda i: (i.path != first, i.path in needing, i.path not in slow))
