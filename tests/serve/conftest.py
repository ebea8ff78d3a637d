import warnings

import pytest

from tests.serve.harness import Server, spec_of

FORMATS = ("gguf", "openvino")


@pytest.fixture(params=FORMATS)
def model(request):
    """Both engines pass the same tests; each test server names its models by their format."""
    return request.param


@pytest.fixture(scope="package")
def smol(smol_repository, tmp_path_factory):
    specs = [spec_of(smol_repository, format, format, context=1024) for format in FORMATS]
    with Server(tmp_path_factory.mktemp("smol"), specs) as server:
        yield server.wait_ready()


@pytest.fixture(scope="package")
def tiny(tiny_repository, tmp_path_factory):
    specs = [spec_of(tiny_repository, format, format) for format in FORMATS]
    with Server(tmp_path_factory.mktemp("tiny"), specs, max_body="1MB") as server:
        yield server.wait_ready()


@pytest.fixture(autouse=True)
def _legacy_completions_are_wanted():
    """The `openai` client marks that route as deprecated."""
    warnings.filterwarnings("ignore", "^deprecated$", DeprecationWarning)


@pytest.fixture(autouse=True)
def _no_warning_for_each_token():
    """llguidance reads a vocabulary through a function that llama-cpp-python has deprecated."""
    warnings.filterwarnings("ignore", "llama_token_get_attr", DeprecationWarning)
