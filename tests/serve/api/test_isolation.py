"""No one request or connection stops the others. The benchmark has the times."""

import json
import threading
import time
from contextlib import ExitStack

import httpx
import psutil
import pytest

from modelkiln_serve.api.bodies import parse_body
from modelkiln_serve.api.errors import ApiError
from modelkiln_serve.api.openai.requests import ChatRequest, CompletionRequest
from modelkiln_serve.engines import load_engine
from modelkiln_serve.engines.base import RefusedError, Sampling
from modelkiln_serve.worker.intake import Intake
from modelkiln_serve.worker.messages import EngineRequest
from modelkiln_serve.worker.preparing import SLICE_CHARACTERS, prepare
from modelkiln_serve.worker.scheduler import Scheduler
from tests.serve.harness import (
    Server,
    is_gone,
    read_all,
    spec_of,
    user,
    wait_until,
    with_template,
)

CHAT = "/v1/chat/completions"
MOODY = (
    "{% set said = messages[-1].content %}{{ said }}"
    "{% if said == 'slow' %}{% for _ in range(99999) %}{% for _ in range(99999) %}"
    "{% endfor %}{% endfor %}{% elif said == 'large' %}{{ (said * 10**8) | length }}{% endif %}"
)
FEW_FILES = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))"


def say(text):
    return {"model": "m", "messages": user(text), "max_tokens": 1}


def strings(*lengths):
    fields = {f"f{n}": {"type": "string", "maxLength": size} for n, size in enumerate(lengths)}
    return Sampling(json_schema={"type": "object", "properties": fields, "required": list(fields)})


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        (ChatRequest, lambda: say("a") | {"logit_bias": dict.fromkeys(range(700_000), 1)}),
        (CompletionRequest, lambda: {"model": "m", "prompt": [""] * 2_700_000}),
        (ChatRequest, lambda: say([{"type": "text", "text": ""}] * 300_000)),
        (ChatRequest, lambda: say("a") | {"user": [[]] * 2_000_000}),
    ],
    ids=["biases", "prompts", "parts", "lists"],
)
def test_values_are_counted_before_they_are_built(kind, body):
    with pytest.raises(ApiError) as caught:
        parse_body(kind, json.dumps(body()).encode())
    assert caught.value.code == "too_many_values"


def test_signs_inside_a_string_are_not_counted():
    text = '{"a": ["\\"]},' * 200_000
    request = parse_body(ChatRequest, json.dumps(say(text)).encode())
    assert request.messages[0].content[0].text == text


def test_text_that_cannot_fit_is_never_tokenized_whole(tiny_repository, model, monkeypatch):
    engine, read = load_engine(spec_of(tiny_repository, model, "m"), 1), []
    encode = engine.tokenizer.encode
    monkeypatch.setattr(
        engine.tokenizer,
        "encode",
        lambda text, **how: read.append(len(text)) or encode(text, **how),
    )
    with pytest.raises(RefusedError, match="at least"):
        prepare(EngineRequest(["<|im_end|>" * 66_000], Sampling()), engine, 8192)
    assert max(read) == SLICE_CHARACTERS and sum(read) < 100_000


def test_replies_go_on_while_a_schema_is_compiled(tiny_repository, model, monkeypatch):
    spec = spec_of(tiny_repository, model, "m")
    engine, go_on, ready = load_engine(spec, 1), threading.Event(), threading.Event()
    scheduler, compile = Scheduler(engine, spec.serving), engine.prepare
    monkeypatch.setattr(
        engine, "prepare", lambda s: (s.json_schema is None or go_on.wait(60)) and compile(s)
    )

    def ended():
        intake.hand_over()
        while scheduler.busy:
            scheduler.step()
        return [(e.request_id, getattr(e, "code", None)) for e in scheduler.take_update().events]

    intake = Intake(scheduler, 600, ready.set)
    intake.submit(0, EngineRequest(["a"], strings(8, 5), max_tokens=2))
    intake.submit(1, EngineRequest(["a"], Sampling(), max_tokens=2))
    assert ended() == [(1, None)]
    go_on.set()
    assert ready.wait(60) and ended() == [(0, None)]

    go_on.clear()
    intake = Intake(scheduler, -1, ready.set)
    intake.submit(2, EngineRequest(["a"], strings(8, 5)))
    assert ended() == [(2, "prepare_timeout")]
    go_on.set()


def test_openvino_judges_a_schemas_cost_before_it_compiles():
    from modelkiln_serve.engines.openvino.schema_limits import too_costly

    assert not too_costly(strings(80, 50, 500, 30).json_schema)
    assert not too_costly(strings(*[80, 50, 500, 30] * 20).json_schema)
    assert "too many different ways" in too_costly(strings(*range(100, 180)).json_schema)


@pytest.fixture(scope="module")
def moody(tiny_repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("moody")
    spec = with_template(tiny_repository, folder, "m", MOODY)
    options = {"template_timeout": 2, "header_timeout": 2, "hang_timeout": 3}
    with Server(folder, [spec], before=FEW_FILES, **options) as server:
        yield server.wait_ready()


@pytest.mark.parametrize(("text", "cause"), [("slow", "template_timeout"), ("large", "memory")])
@pytest.mark.slow
def test_a_template_has_limits_on_time_and_memory(moody, text, cause):
    response = moody.http.post(CHAT, json=say(text))
    assert response.status_code == 400 and cause in response.text
    assert moody.http.post(CHAT, json=say("Hi")).status_code == 200


@pytest.mark.slow
def test_slow_renderings_block_neither_chat_nor_sigterm(tiny_repository, tmp_path):
    spec = with_template(tiny_repository, tmp_path, "m", MOODY)
    with Server(tmp_path, [spec], template_timeout=3600, drain_timeout=0.1) as server:
        assert server.wait_ready().http.post(CHAT, json=say("Hi")).status_code == 200
        (first,) = server.renderers()
        with ExitStack() as abandoned:
            for _ in range(6):
                abandoned.enter_context(server.send(CHAT, say("slow")))
            wait_until(lambda: len(server.renderers()) > 1, "a second renderer starts")
        wait_until(lambda: is_gone(first), "the abandoned rendering is ended")
        waiting = server.send(CHAT, say("slow"))
        assert server.http.post(CHAT, json=say("Hi")).status_code == 200
        renderers = server.renderers()
        server.process.terminate()
        assert b"shutting_down" in read_all(waiting)
        assert server.process.wait(60) == 0 and all(map(is_gone, renderers))
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_a_stall_of_the_front_is_not_blamed_on_the_engine(moody):
    processes = [psutil.Process(moody.process.pid), moody.engine("m")]
    for process in processes:
        process.suspend()
    time.sleep(3.5)
    for process in processes:
        process.resume()
    assert moody.http.post(CHAT, json=say("Hi")).status_code == 200
    assert " failed: " not in moody.log


def test_idle_connections_give_way_to_new_ones(moody):
    with ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(moody.connect())
        assert httpx.get(f"{moody.url}/v2/health/live").status_code == 200
    assert moody.log.count("serve.max_connections") == 1 and "Traceback" not in moody.log


@pytest.mark.parametrize("earlier", [b"", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"])
@pytest.mark.slow
def test_headers_have_a_deadline(moody, earlier):
    with moody.connect() as connection:
        connection.sendall(earlier)
        assert not earlier or connection.recv(1000).startswith(b"HTTP/1.1 200")
        connection.sendall(b"GET /health HTTP/1.1\r\n")
        assert connection.recv(1000) == b""
