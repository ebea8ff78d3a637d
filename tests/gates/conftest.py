import shutil

import pytest

from tests.support.gguf_files import gguf_parts


@pytest.fixture
def tiny_gguf(tiny_repository):
    return tiny_repository / "tiny" / "Q8_0" / "tiny-Q8_0.gguf"


@pytest.fixture
def parts(tiny_gguf):
    return gguf_parts(tiny_gguf)


@pytest.fixture
def planted(parts, tmp_path):
    """Writes `parts` as they are by then: a bare GGUF, as another tool would leave it."""
    return lambda **options: parts.write(tmp_path / "planted.gguf", **options)


@pytest.fixture
def bare_ir(tiny_repository, tmp_path):
    """An IR folder with nothing of modelkiln's in it."""
    ours = shutil.ignore_patterns("modelkiln*", "graph.pbtxt", "README.md")
    return shutil.copytree(tiny_repository / "tiny" / "int8", tmp_path / "ir", ignore=ours)
