"""Each destination is a real client, a proxy that can break, and a loopback server."""

import json
import os
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import boto3
import pytest
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec
from huggingface_hub import constants
from huggingface_hub.utils import _http

from modelkiln.common import retry
from tests.destinations import servers
from tests.destinations.hub_server import WRITE_TOKEN, Hub
from tests.destinations.proxy import Proxy
from tests.support.programs import program

NETWORKED = ["hub", "oci", "s3"]


@dataclass
class Destination:
    kind: str
    url: str
    proxy: Proxy | None = None
    backend: Any = None
    """The way in behind modelkiln's back."""


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """No login of this machine is found, and retries do not wait."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "GITHUB_", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")):
            monkeypatch.delenv(name)
    settings = servers.AWS_SETTINGS | {
        "AWS_MAX_ATTEMPTS": "1",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{servers.free_port()}",
        "DOCKER_CONFIG": str(tmp_path / "docker"),
        "HF_TOKEN_PATH": str(tmp_path / "no-token"),
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", settings["HF_TOKEN_PATH"])
    monkeypatch.setattr(retry, "PAUSES", (0, 0))
    monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=lambda seconds: None, time=time.time))


@pytest.fixture(scope="session")
def registry_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("registry")
    with servers.docker_registry(program("docker-registry"), folder) as host:
        yield SimpleNamespace(host=host, folder=folder)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with servers.moto_s3(tmp_path_factory.mktemp("s3")) as host:
        yield host


@pytest.fixture
def folder(tmp_path):
    return Destination("folder", str(tmp_path / "published"))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub(tmp_path / "hub") as server, Proxy(server.host) as proxy:
        template = proxy.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", proxy.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_ENDPOINT", proxy.url)
        monkeypatch.setenv("HF_HUB_DISABLE_XET", "1")
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
        yield Destination("hub", "hf://acme/bot", proxy, server)


@pytest.fixture
def oci(registry_server):
    with Proxy(registry_server.host) as proxy:
        url = f"oci://{proxy.host}/models/{uuid.uuid4().hex}"
        yield Destination("oci", url, proxy, registry_server)


@pytest.fixture
def s3(s3_server, monkeypatch):
    storage = boto3.Session().resource("s3", endpoint_url=f"http://{s3_server}")
    bucket = storage.create_bucket(Bucket=uuid.uuid4().hex)
    with Proxy(s3_server) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield Destination("s3", f"s3://{bucket.name}/team/models", proxy, bucket)
    bucket.objects.delete()


@pytest.fixture(params=["folder", *NETWORKED])
def destination(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=NETWORKED)
def remote(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def models(tmp_path):
    return tmp_path / "models"


@pytest.fixture
def pulled(tmp_path):
    return tmp_path / "pulled here é"


@pytest.fixture
def make_keys(tmp_path):
    def make(name="release", password=None):
        key, files = ec.generate_private_key(ec.SECP256R1()), SimpleNamespace()
        lock = pem.BestAvailableEncryption(password) if password else pem.NoEncryption()
        files.private, files.public = tmp_path / f"{name}.key", tmp_path / f"{name}.pub"
        files.private.write_bytes(
            key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, lock)
        )
        files.public.write_bytes(
            key.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)
        )
        return files

    return make


@pytest.fixture
def cli():
    """Runs the command line with --json, and checks its exit code."""

    def run(*arguments, exits=0):
        command = [sys.executable, "-m", "modelkiln", *map(str, arguments), "--json"]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=600)
        assert done.returncode == exits, done.stdout + done.stderr
        return SimpleNamespace(report=json.loads(done.stdout), said=done.stdout + done.stderr)

    return run
