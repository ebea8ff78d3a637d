"""Outside programs that tests run for real."""

import os
import shutil

import pytest


def program(name):
    """Its path. A missing one skips the test, except in CI, which installs them all."""
    folders = [os.environ.get("MODELKILN_LLAMA_BIN"), os.environ.get("PATH")]
    if found := shutil.which(name, path=os.pathsep.join(filter(None, folders))):
        return found
    reason = f"{name} is not installed; .ci/run installs it"
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)
