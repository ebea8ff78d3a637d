"""Health, supervision, shutdown, the API key and the operator's settings."""

import os
import shutil
import signal
import socket
import subprocess
import sys

import anthropic
import gguf
import httpx
import openai
import psutil
import pytest

from modelkiln_serve.api.options import ServerOptions
from modelkiln_serve.catalog import Catalog
from modelkiln_serve.common.errors import InputError, MachineError
from modelkiln_serve.server import run
from tests.serve.harness import ROOT, Server, is_gone, read_all, spec_of, user, wait_until

COMPLETIONS = "/v1/completions"
OTHER = {"gguf": "openvino", "openvino": "gguf"}


def short(model):
    return {"model": model, "prompt": "a", "max_tokens": 2, "ignore_eos": True}


def long(model, **settings):
    return {"model": model, "prompt": "a", "ignore_eos": True, "n": 64} | settings


@pytest.mark.parametrize("fault", ["dies", "hangs"])
@pytest.mark.slow
def test_a_failed_engine_fails_its_requests_and_comes_back(tiny_repository, tmp_path, model, fault):
    specs = [spec_of(tiny_repository, format, format) for format in OTHER]
    with Server(tmp_path, specs, hang_timeout=4, max_queue=256) as server:
        engine = server.wait_ready().engine(model)
        stream = server.client.completions.create(
            model=model, prompt="a", n=64, stream=True, extra_body={"ignore_eos": True}
        )
        unstreamed = server.send(COMPLETIONS, long(model))
        wait_until(lambda: server.metric("queued_sequences", model) > 64, "both are in")
        engine.kill() if fault == "dies" else engine.suspend()

        cause = "signal 9" if fault == "dies" else "no sign of life"
        with pytest.raises(openai.APIError, match=cause):
            list(stream)
        assert server.http.get("/v2/health/ready").status_code == 503
        assert cause in server.status(model)["status"]["error_message"]
        assert server.http.post(COMPLETIONS, json=short(model)).status_code == 503
        assert read_all(unstreamed).startswith(b"HTTP/1.1 503")
        assert server.http.get("/v2/health/live").status_code == 200
        assert server.http.post(COMPLETIONS, json=short(OTHER[model])).status_code == 200

        server.wait_available(model)
        assert is_gone(engine)
        assert server.status(model)["status"]["error_code"] == "OK"
        assert server.http.post(COMPLETIONS, json=short(model)).status_code == 200
        assert server.metric("engine_restarts_total", model) == 1


@pytest.mark.slow
def test_a_model_that_cannot_load_says_why_and_is_retried(tiny_repository, tmp_path, model):
    good = spec_of(tiny_repository, model, "good")
    folder = tmp_path / "copy"
    shutil.copytree(good.path if good.path.is_dir() else good.path.parent, folder)
    weights = folder / ("openvino_model.bin" if good.path.is_dir() else good.path.name)
    whole = weights.read_bytes()
    weights.write_bytes(whole[: len(whole) // 2])
    path = folder if good.path.is_dir() else weights
    broken = good.model_copy(update={"names": ["broken"], "path": path})
    with Server(tmp_path, [broken, good]) as server:
        server.wait_available("good")
        wait_until(lambda: "starting it again in 1 s" in server.log, "the back-off grows")
        status = server.status("broken")
        assert (status["state"], status["status"]["error_code"]) == ("LOADING", "UNAVAILABLE")
        with pytest.raises(openai.InternalServerError, match=r"broken is not available: \w"):
            server.client.completions.create(model="broken", prompt="a")
        paths = ("health/ready", "models/broken/ready", "models/good/ready")
        assert [server.http.get(f"/v2/{path}").status_code for path in paths] == [503, 503, 200]
        weights.write_bytes(whole)
        server.wait_available("broken")


@pytest.mark.slow
def test_a_model_that_loads_but_gives_no_token_is_never_available(tiny_repository, tmp_path):
    spec = spec_of(tiny_repository, "gguf", "nan")
    copy = shutil.copyfile(spec.path, tmp_path / "nan.gguf")
    tensors = gguf.GGUFReader(copy, "r+").tensors
    next(one for one in tensors if one.name == "output_norm.weight").data[:] = float("nan")
    with Server(tmp_path, [spec.model_copy(update={"path": copy, "digest": None})]) as server:
        wait_until(lambda: server.status("nan")["status"]["error_code"] != "OK", "it fails")
        assert "produced no token" in server.status("nan")["status"]["error_message"]
        assert "is available" not in server.log


@pytest.mark.parametrize("patient", [True, False])
def test_sigterm_drains(tiny_repository, tmp_path, patient):
    spec = spec_of(tiny_repository, "gguf", "m")
    with Server(tmp_path, [spec], drain_timeout=100 if patient else 0.01) as server:
        engine = server.wait_ready().engine("m")
        connection = server.send(COMPLETIONS, long("m", n=4 if patient else 128, stream=True))
        connection.recv(1)
        # As a service manager does, to every process of the service.
        engine.terminate()
        server.process.terminate()
        data = read_all(connection)
        assert (b"data: [DONE]" in data, b"shutting_down" in data) == (patient, not patient)
        assert server.process.wait(60) == 0
        assert is_gone(engine)
        assert "Traceback" not in server.log


def test_engines_die_with_the_front_and_never_load_torch(tiny_repository, tmp_path):
    with Server(tmp_path, [spec_of(tiny_repository, one, one) for one in OTHER]) as server:
        engines = [server.wait_ready().engine(name) for name in OTHER]
        for name in OTHER:
            request = short(name) | {
                "ignore_eos": False,
                "response_format": {"type": "json_object"},
            }
            assert server.http.post(COMPLETIONS, json=request).status_code == 200
        for process in (psutil.Process(server.process.pid), *engines):
            libraries = [mapping.path for mapping in process.memory_maps()]
            assert not [path for path in libraries if "/torch/" in path]
        engines[0].suspend()
        os.kill(server.process.pid, signal.SIGKILL)
        wait_until(lambda: all(map(is_gone, engines)), "the engines are gone")


def test_the_child_server_reports_its_port_and_ends_with_its_parent(tiny_repository, tmp_path):
    port_file = tmp_path / "port"
    command = [sys.executable, "-m", "modelkiln_serve", tiny_repository, "--port", "0"]
    command += ["--port-file", port_file, "--exit-with-parent"]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE) as process:
        wait_until(port_file.exists, "the port is written")
        url = f"http://127.0.0.1:{port_file.read_text()}"
        wait_until(lambda: httpx.get(f"{url}/v2/health/ready").is_success, "it is ready")
        assert set(httpx.get(f"{url}/v1/config").json()) == {"tiny", "tiny:int8", "tiny:Q8_0"}
        children = psutil.Process(process.pid).children()
    assert len(children) == 3
    wait_until(lambda: all(map(is_gone, children)), "the engines and the renderer are gone")


@pytest.fixture(scope="module")
def configured(tiny_repository, tmp_path_factory):
    hello = 19556
    spec = spec_of(
        tiny_repository, "gguf", "m", max_tokens=5, sampling={"top_k": 1}, stop_token_ids=[hello]
    )
    folder = tmp_path_factory.mktemp("configured")
    with Server(folder, [spec], api_key="open sesame\n", client_timeout=1) as server:
        yield server.wait_ready()


def test_a_reply_that_is_never_read_is_dropped_with_its_connection(configured):
    echoes = {"model": "m", "prompt": "-" * 64 * 500, "echo": True, "n": 128, "max_tokens": 1}
    front = psutil.Process(configured.process.pid)
    with configured.send("/v1/completions", echoes, receive_buffer=1024) as stalled:
        assert stalled.recv(12) == b"HTTP/1.1 200"
        own = stalled.getsockname()
        wait_until(lambda: all(c.raddr != own for c in front.net_connections()), "it is dropped")


def test_the_api_key_guards_all_but_health(configured):
    for path in ("/v1/models", "/v1/config", "/metrics", "/v2/models/m/ready"):
        assert httpx.get(configured.url + path).status_code == 401
        assert configured.http.get(path).status_code == 200
    assert httpx.get(f"{configured.url}/v2/health/ready").status_code == 200
    with pytest.raises(openai.AuthenticationError):
        configured.client.with_options(api_key="open").completions.create(model="m", prompt="a")
    assert "sesame" not in configured.log


def test_anthropics_key_header_and_error(configured):
    ask = {"model": "m", "messages": user("a"), "max_tokens": 1}
    assert configured.anthropic.messages.create(**ask).usage.output_tokens == 1
    with pytest.raises(anthropic.AuthenticationError) as caught:
        configured.anthropic.with_options(api_key="open").messages.create(**ask)
    assert caught.value.body["error"]["type"] == "authentication_error"


@pytest.mark.parametrize("path", ["/health", "/v2/health/live", "/v2/health/ready"])
def test_health_takes_head_and_needs_no_key(configured, path):
    assert httpx.head(configured.url + path).status_code == 200


def test_the_models_own_defaults_hold_until_a_request_sets_others(configured):
    def chat(**settings):
        create = configured.client.chat.completions.create
        return create(model="m", messages=user("a"), n=4, temperature=2, **settings)

    default, chosen = chat(), chat(max_tokens=7, extra_body={"top_k": 0, "ignore_eos": True})
    assert len({choice.message.content for choice in default.choices}) == 1
    assert len({choice.message.content for choice in chosen.choices}) == 4
    assert (default.usage.completion_tokens, chosen.usage.completion_tokens) == (20, 28)
    stopped = chat(logit_bias={19556: 100}).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == ("", "stop")


def test_a_body_that_never_arrives_times_out(configured):
    with socket.create_connection(("127.0.0.1", configured.port), timeout=60) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n"
            b"Authorization: Bearer open sesame\r\n\r\n{"
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


def test_what_cannot_start_is_refused_with_a_remedy(tiny_repository, model, monkeypatch):
    spec = spec_of(tiny_repository, model, "m")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        options = ServerOptions(port=taken.getsockname()[1])
        with pytest.raises(MachineError, match="another --port"):
            run(lambda: Catalog([spec]), options)
        with pytest.raises(InputError, match="2 models are named m"):
            run(lambda: Catalog([spec, spec]), options)
        with pytest.raises(MachineError, match=r"no device 'GPU\.9' here; it has CPU"):
            run(lambda: Catalog([spec.model_copy(update={"device": "GPU.9"})]), options)
        monkeypatch.setattr("modelkiln_serve.engines.find_spec", lambda name: None)
        with pytest.raises(MachineError, match="pip install"):
            run(lambda: Catalog([spec]), options)
