"""A running server takes new versions, and shares one memory budget among its models."""

import asyncio
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

import modelkiln
from modelkiln.repository.artifact import Artifact, describe_files
from modelkiln.repository.sealing import seal
from modelkiln.repository.store import Repository
from modelkiln_serve.api.metrics import Metrics
from modelkiln_serve.api.options import ServerOptions
from modelkiln_serve.api.pool import Pool
from modelkiln_serve.api.residency import Version
from modelkiln_serve.api.status import StatusRoutes
from modelkiln_serve.api.supervisor import Supervisor
from modelkiln_serve.catalog import catalog_reader, discover
from modelkiln_serve.model.manifest import GateResult, read_manifest
from modelkiln_serve.worker import pinning
from tests.serve.harness import Server, read_all, runs, user, wait_until
from tests.support.verdicts import assert_fails, gate_of, outcome

GGUF, IR = "tiny:Q8_0", "tiny:int8"
CHAT = "/v1/chat/completions"


def new_version(root, change=lambda data: data[:-1] + bytes([data[-1] ^ 1]), **keys):
    repository = Repository(root)
    with repository.staging() as stage:
        artifact = Artifact.open(shutil.copytree(root / "tiny/Q8_0", stage / "new"))
        artifact.model_path.write_bytes(change(artifact.model_path.read_bytes()))
        changed = artifact.updated(files=describe_files(artifact.folder), gated_digest="", **keys)
        return repository.add(seal(changed))[0].manifest.digest


@pytest.fixture
def one_model(repository_copy):
    modelkiln.remove(repository_copy, IR)
    return repository_copy


def digest(server, name=GGUF):
    return server.http.get(f"/v1/models/{name}").json()["digest"]


def ask(server, name=GGUF):
    return server.client.chat.completions.create(model=name, messages=user("Hi"), max_tokens=2)


@contextmanager
def streaming_clients(server):
    """Any request that fails or is cut raises. Gives the fingerprints that were seen."""
    stop, seen = threading.Event(), set()
    settings = {"max_tokens": 48, "stream": True, "extra_body": {"ignore_eos": True}}

    def client():
        while not stop.is_set():
            *_, last = server.client.chat.completions.create(
                model="tiny", messages=user("Hi"), **settings
            )
            assert last.choices[0].finish_reason == "length"
            seen.add(last.system_fingerprint)

    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(client) for _ in range(8)]
        try:
            wait_until(lambda: seen, "a stream has ended")
            yield seen
        finally:
            stop.set()
        for one in clients:
            one.result()


@pytest.mark.parametrize("room", [2.5, 1.5])
def test_a_swap_and_a_rollback_fail_no_request(room, one_model, tmp_path):
    budget = int(discover(one_model)[0].memory_bytes * room)
    with Server(tmp_path, one_model, total_memory=budget) as server:
        old, engine = digest(server.wait_ready()), server.engine(GGUF)
        with streaming_clients(server) as seen:
            new = new_version(one_model)
            said = server.http.post("/v1/config/reload").json()[GGUF]["reload"]
            assert digest(server) == new and ("waited" in said) == (room < 2)
            wait_until(lambda: len(seen) == 2, "the new version has answered")
            modelkiln.rollback(one_model, GGUF)
            server.process.send_signal(signal.SIGHUP)
            wait_until(lambda: digest(server) == old, "the old version is back")
        wait_until(lambda: not engine.is_running(), "the first engine has ended")


@pytest.mark.parametrize("room", [2.5, 1.5])
@pytest.mark.slow
def test_a_version_that_cannot_load_leaves_the_old_one_serving(room, one_model, tmp_path):
    budget = int(discover(one_model)[0].memory_bytes * room)
    with Server(tmp_path, one_model, total_memory=budget) as server:
        old = digest(server.wait_ready())
        with streaming_clients(server):
            new_version(one_model, lambda data: data.replace(b"attn_q.", b"attn_x."))
            response = server.http.post("/v1/config/reload")
            assert (response.status_code, digest(server)) == (409, old)
            assert ask(server).usage.completion_tokens
        assert server.http.get("/v2/health/ready").status_code == 200


@pytest.mark.slow
def test_a_restart_serves_the_bytes_that_were_proven_or_none(one_model, tmp_path):
    with Server(tmp_path, one_model) as server:
        old = digest(server.wait_ready())
        new_version(one_model, gates=[GateResult(gate="smoke", status="deferred", message="")])
        assert server.http.post("/v1/config/reload").status_code == 200
        assert digest(server) == old
        new_version(one_model)
        server.engine(GGUF).kill()
        wait_until(lambda: server.log.count(" is available ") == 2, "the engine is back")
        assert digest(server) == old
        assert any("versions" in m.path for m in server.engine(GGUF).memory_maps())
        modelkiln.remove(one_model, GGUF, versions=True)
        server.engine(GGUF).kill()
        wait_until(lambda: "are not those" in str(server.status(GGUF)), "it refuses the files")
        assert server.http.get("/v2/health/ready").status_code == 503


@pytest.mark.slow
def test_smoke_tells_a_server_that_runs_last_weeks_weights(one_model, tmp_path):
    (cases := tmp_path / "cases.csv").write_text("prompt,not_contains,max_tokens\nHi,Qwxyz,4")
    with Server(tmp_path, one_model) as server:
        new_version(one_model)
        url = server.wait_ready().url
        assert_fails(
            gate_of(outcome(modelkiln.smoke, one_model, url=url), "smoke"), "other weights"
        )
        server.http.post("/v1/config/reload")
        report = modelkiln.smoke(one_model, url=url, settings={"gates.cases": cases})
        assert "these very weights" in gate_of(report, "smoke").message
        assert gate_of(report, "cases").message == "1 of 1 cases pass"


def test_a_name_never_passes_to_another_model_behind_the_users_back(repository_copy, tmp_path):
    new_version(repository_copy, default=True)
    read = catalog_reader(repository_copy, GGUF)
    with Server(tmp_path, repository_copy) as server:
        old = digest(server, "tiny")
        failed = [GateResult(gate="smoke", status="failed", message="")]
        current = Artifact.open(repository_copy / "tiny/Q8_0")
        seal(current.updated(gates=failed), repository=Repository(repository_copy))
        assert server.http.post("/v1/config/reload").status_code == 409
        assert digest(server, "tiny") == old
    with pytest.raises(modelkiln.InputError, match="no model is named"):
        read().require_models()


def states(server):
    return [server.status(name)["state"] for name in (IR, GGUF)]


@pytest.mark.slow
def test_models_beyond_the_budget_load_on_demand_and_push_idle_ones_out(tiny_repository, tmp_path):
    budget = max(spec.memory_bytes for spec in discover(tiny_repository)) + 1
    with Server(tmp_path, tiny_repository, total_memory=budget) as server:
        server.wait_ready()
        assert states(server) == ["AVAILABLE", "UNLOADED"]
        ask(server)
        assert states(server) == ["UNLOADED", "AVAILABLE"]
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(lambda name: ask(server, name).choices, [IR, GGUF] * 2))
        assert sorted(states(server)) == ["AVAILABLE", "UNLOADED"]


@pytest.mark.slow
def test_an_idle_model_is_unloaded_and_comes_back(one_model, tmp_path):
    with Server(tmp_path, one_model, idle_timeout=0.5) as server:
        wait_until(lambda: server.status(GGUF)["state"] == "UNLOADED", "it is unloaded")
        assert psutil.Process(server.process.pid).children() == server.renderers()
        assert server.http.get("/v2/health/ready").status_code == 200
        assert ask(server).usage.completion_tokens
        wait_until(lambda: server.status(GGUF)["state"] == "UNLOADED", "it is unloaded again")
        modelkiln.remove(one_model, GGUF)
        assert server.http.get("/v2/health/ready").status_code == 503


@pytest.mark.slow
def test_a_client_that_is_gone_or_stalled_holds_no_model(tiny_repository, tmp_path):
    budget = max(spec.memory_bytes for spec in discover(tiny_repository)) + 1
    options = {"total_memory": budget, "client_timeout": 3600}
    with Server(tmp_path, tiny_repository, **options) as server:
        engine = server.wait_ready().engine(IR)
        engine.suspend()  # So that its one request stays open.
        running = server.send(CHAT, {"model": IR, "messages": user("Hi"), "max_tokens": 1})
        server.http.get("/health")
        for _ in range(12):
            with server.send(CHAT, {"model": GGUF, "messages": user("Hi")}):
                server.http.get("/health")
        wait_until(lambda: server.log.count(" 499 ") == 12, "all have left", 30)
        engine.resume()
        assert read_all(running).startswith(b"HTTP/1.1 200") and ask(server, IR).choices
        assert "Unloading" not in server.log

        # Some MB of reply for little work.
        echoes = {"prompt": "-" * 64 * 400, "echo": True, "n": 128, "max_tokens": 1, "stream": True}
        with server.send("/v1/completions", {"model": GGUF} | echoes, receive_buffer=1024) as slow:
            assert slow.recv(12) == b"HTTP/1.1 200"
            assert ask(server, IR).choices and "/v1/completions" not in server.log


@pytest.mark.slow
def test_a_rollback_while_a_model_loads_fails_no_request(one_model, tmp_path):
    new = new_version(one_model)
    with Server(tmp_path, one_model, idle_timeout=0.2) as server, ThreadPoolExecutor(1) as pool:
        wait_until(lambda: server.status(GGUF)["state"] == "UNLOADED", "it is unloaded")
        asked, front = pool.submit(ask, server), psutil.Process(server.process.pid)

        def loading():
            engines = (one for one in front.children() if runs(one, "worker.loop"))
            return next((e for e in engines if "llama" in str(e.memory_maps())), None)

        (engine := wait_until(loading, "an engine has found its files")).suspend()
        modelkiln.rollback(one_model, GGUF)
        engine.resume()
        assert asked.result().system_fingerprint in new
        assert "was moved while it loaded" in server.log and " failed: " not in server.log


HANGS_UP = """
import signal, sys
from modelkiln_serve import catalog
reads, real_read = [], catalog.read_catalog
def read_and_hang_up(path):
    reads.append(path)
    print("Read", len(reads), file=sys.stderr)
    if len(reads) == 1:
        signal.raise_signal(signal.SIGHUP)
    return real_read(path)
catalog.read_catalog = read_and_hang_up
"""


def test_an_early_sighup_is_a_reload_and_a_reload_can_retire_the_last_model(one_model, tmp_path):
    with Server(tmp_path, one_model, before=HANGS_UP) as server:
        wait_until(lambda: "Read 2" in server.log, "the signal is followed")
        engine = server.wait_ready().engine(GGUF)
        away = one_model.rename(tmp_path / "unmounted")
        assert server.http.post("/v1/config/reload").status_code == 409 and ask(server).choices
        modelkiln.remove(away.rename(one_model), GGUF)
        assert server.http.post("/v1/config/reload").status_code == 200
        assert (
            server.http.post(CHAT, json={"model": GGUF, "messages": user("a")}).status_code == 404
        )
        assert server.http.get("/v2/health/ready").status_code == 503
        wait_until(lambda: not engine.is_running(), "its engine has ended")


@pytest.mark.parametrize(("place", "name"), [("", GGUF), ("tiny/Q8_0", None)])
def test_a_reload_finds_a_chosen_model_removed(repository_copy, place, name):
    read = catalog_reader(repository_copy / place, name)
    assert read().specs
    modelkiln.remove(repository_copy, GGUF)
    assert not read().specs


def test_probes_read_no_manifest_twice(tiny_repository, monkeypatch):
    read, spec = [], discover(tiny_repository)[0]
    monkeypatch.setattr(pinning, "read_manifest", lambda at: read.append(at) or read_manifest(at))
    pool = Pool(None, options := ServerOptions(), metrics := Metrics())
    pool.by_name = {str(n): Version(Supervisor(spec, options, metrics)) for n in range(20)}
    routes = StatusRoutes(pool)
    assert asyncio.run(routes.ready()).status_code == 200 and len(read) == 1
    for _ in range(2):
        asyncio.run(routes.config())
    assert len(read) == 20


@pytest.mark.parametrize("file", ["tiny/int8/openvino_model.bin", "tiny/int8/modelkiln.json"])
@pytest.mark.slow
def test_a_cut_file_stops_only_its_own_model(file, repository_copy, tmp_path):
    (repository_copy / file).write_bytes(b"{")
    with Server(tmp_path, repository_copy) as server:
        assert ask(server.wait_ready()).usage.completion_tokens
        response = server.http.post("/v1/completions", json={"model": IR, "prompt": "a"})
        assert response.status_code == 503 and "roll it back" in response.text
