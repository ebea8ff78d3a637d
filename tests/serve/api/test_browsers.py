"""Other sites' pages are kept out, and allowed ones get CORS."""

import pytest
from fastapi.testclient import TestClient
from pydantic import ValidationError

from modelkiln_serve.api.app import create_app
from modelkiln_serve.api.metrics import Metrics
from modelkiln_serve.api.options import ServerOptions
from modelkiln_serve.api.pool import Pool

APP = "https://app.example"


def client(on_loopback=True, **settings):
    options, metrics = ServerOptions(**{"api_key": None} | settings), Metrics()
    app = create_app(Pool(None, options, metrics), options, metrics, on_loopback=on_loopback)
    return TestClient(app, "http://localhost:8000")


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Origin": "https://other.example"}, "origin_not_allowed"),
        ({"Origin": "null"}, "origin_not_allowed"),
        ({"Origin": "http://127.0.0.1:1"}, "origin_not_allowed"),
        ({"Host": "other.example", "Origin": "http://other.example"}, "host_not_allowed"),
        ({"Host": "localhost.other.example"}, "host_not_allowed"),
        ({"Host": "[::1"}, "host_not_allowed"),
        ({"Host": "[::1]:80", "Origin": "http://[::1]:80"}, None),
        ({"Host": "LOCALHOST:9"}, None),
    ],
)
def test_a_simple_post_from_a_page(tiny, headers, code):
    body = '{"model": "gguf", "prompt": "a", "max_tokens": 1}'
    headers = headers | {"Content-Type": "text/plain"}
    response = tiny.http.post("/v1/completions", content=body, headers=headers)
    assert response.status_code == (403 if code else 200)
    assert response.json().get("error", {}).get("code") == code


def test_an_allowed_origin_gets_cors_even_without_the_key():
    allowing = client(allowed_origins=f"{APP}/, http://localhost:3000", api_key="k")
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    responses = [
        allowing.options("/v1/messages", headers={"Origin": APP} | asks),
        allowing.get("/v1/models", headers={"Origin": APP}),
        allowing.get("/v1/models", headers={"Origin": APP, "x-api-key": "k"}),
        allowing.get("/v1/models", headers={"Origin": "https://other.example", "x-api-key": "k"}),
    ]
    found = [(one.status_code, one.headers.get("Access-Control-Allow-Origin")) for one in responses]
    assert found == [(200, APP), (401, APP), (200, APP), (403, None)]


@pytest.mark.parametrize(
    ("on_loopback", "hosts", "status"),
    [(True, "Models.example", 200), (True, "*", 200), (False, "", 200), (False, "b.example", 403)],
)
def test_hosts(on_loopback, hosts, status):
    asked = client(on_loopback, allowed_hosts=hosts)
    assert asked.get("/v1/models", headers={"Host": "models.example:80"}).status_code == status


@pytest.mark.parametrize(
    "setting", [{"allowed_origins": "app.example"}, {"allowed_hosts": APP}, {"api_key": "\n"}]
)
def test_a_setting_that_could_never_match_is_refused(setting):
    with pytest.raises(ValidationError):
        ServerOptions(**setting)
