"""The Hub's own ways to fail, through the real huggingface_hub and hf_xet."""

from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from modelkiln.commands.publish import publish
from modelkiln.commands.pull import pull
from modelkiln.common import retry
from modelkiln.source.hub import HubOrigin
from modelkiln_serve.common.errors import MachineError
from tests.support.artifacts import GGUF, add_artifact, contents

REPO, WEIGHTS = "acme/bot", "model.safetensors"
OUTCOMES = [(403, r"answered 403 \(Xet.*HF_TOKEN"), (503, "gave up after 3 tries")]


@pytest.fixture
def checkpoint(hub, models, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "downloads"))
    publish(add_artifact(models).folder, hub.url)
    hub.backend.put(REPO, WEIGHTS, b"weights")
    return HubOrigin(REPO, None)


@pytest.fixture
def xet(monkeypatch, tmp_path):
    """Its client would itself retry for minutes."""
    settings = {"CLIENT_RETRY_MAX_ATTEMPTS": "0", "CLIENT_RETRY_BASE_DELAY": "1ms"}
    for name, value in (settings | {"CACHE": str(tmp_path / "xet")}).items():
        monkeypatch.setenv(f"HF_XET_{name}", value)

    def fail_with(hub, status):
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
        hub.backend.xet_status = status

    return fail_with


@pytest.mark.parametrize(("status", "message"), OUTCOMES)
def test_a_xet_upload_is_retried_unless_it_was_refused(status, message, hub, models, xet):
    add_artifact(models)
    xet(hub, status)
    with pytest.raises(MachineError, match=message):
        publish(models, hub.url)
    assert hub.backend.xet_requests and GGUF not in hub.backend.repos[REPO].files


@pytest.mark.parametrize(("status", "message"), OUTCOMES)
def test_a_xet_download_is_retried_unless_it_was_refused(status, message, hub, checkpoint, xet):
    xet(hub, status)
    with pytest.raises(MachineError, match=message):
        checkpoint.fetch([WEIGHTS])
    assert hub.backend.xet_requests


def test_a_download_outlasts_the_clients_own_retries(hub, checkpoint):
    hub.proxy.fail(503, lambda request: request.path.endswith(WEIGHTS), times=9)
    assert checkpoint.fetch([WEIGHTS])[0].read_bytes() == b"weights"


def test_the_rate_limit_is_waited_out(hub, models, checkpoint, monkeypatch):
    pauses = []
    monkeypatch.setattr(retry, "time", SimpleNamespace(sleep=pauses.append))
    hub.proxy.fault_headers = {"RateLimit": '"api";r=0;t=240'}
    hub.proxy.fail(429, lambda request: "/commit/" in request.path)
    publish(add_artifact(models, seed=1).folder, hub.url)
    hub.proxy.fail(429, lambda request: request.path.endswith(REPO))
    assert WEIGHTS in HubOrigin(REPO, None).files
    assert pauses == [241, 241]


@pytest.mark.parametrize("repo_exists", [False, True])
def test_a_new_branch_is_made(repo_exists, hub, models, pulled):
    if repo_exists:
        publish(add_artifact(models, seed=1).folder, hub.url)
    add_artifact(models)
    assert GGUF in publish(models, f"{hub.url}@next", dry_run=True).artifacts[0].plan["upload"]
    publish(models, f"{hub.url}@next")
    pull(f"{hub.url}@next", pulled)
    assert contents(pulled) == contents(models)
    assert len(hub.backend.repos[REPO].commits) == 1 + repo_exists
