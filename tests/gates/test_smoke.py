"""Faults A, C and D on a live server: a real one, behind a proxy that plants each."""

import json
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import psutil
import pytest

import modelkiln
from modelkiln.formats.openvino.ir import read_graph
from modelkiln.gates.probes.client import ProbeReply
from modelkiln.gates.probes.next_tokens import mean_regret, regret_limit
from modelkiln.gates.probes.servers import bundled_server
from modelkiln.gates.probes.text import _parts_without_cause
from modelkiln.source.reference import Reference
from modelkiln_serve.catalog import discover
from modelkiln_serve.engines.base import Sampling
from modelkiln_serve.engines.openvino.sequential import SequentialEngine
from modelkiln_serve.model.manifest import REFERENCE_FILE
from modelkiln_serve.worker.messages import EngineRequest
from modelkiln_serve.worker.scheduler import Scheduler
from tests.support.tiny import PADDED_ID, SMOL, make_model_that_writes_padding
from tests.support.verdicts import assert_fails, gate_of, outcome, snapshot

VARIANT = f"{SMOL}/Q4_K_M"


@pytest.fixture(scope="module")
def real_server(smol_repository, tmp_path_factory):
    with bundled_server(smol_repository / VARIANT, [], tmp_path_factory.mktemp("log"), 600) as real:
        yield real


@contextmanager
def proxy(url, plant):
    """`plant(body, forward)` gives the status and text for a completion request."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            response = httpx.get(url + self.path, trust_env=False)
            self.answer(response.status_code, response.text)

        def do_POST(self):
            def forward(body):
                # The proxy cannot pass a hang-up on, so it bounds the reply itself.
                body = {"max_tokens": 160} | body
                response = httpx.post(url + self.path, json=body, timeout=600, trust_env=False)
                return response.status_code, response.text

            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.answer(*plant(body, forward))

        def answer(self, status, text):
            self.send_response(status)
            self.send_header("Content-Length", str(len(text.encode())))
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


EMPTY = json.dumps(
    {"choices": [{"message": {"content": ""}, "finish_reason": None}], "usage": None}
)


def no_graph(body, forward):
    return 404, '{"error": "Mediapipe graph definition with requested name is not found"}'


def empty_when_repeated(seen):
    def plant(body, forward):
        seen.append(body)
        return (200, EMPTY) if seen.count(body) == 3 else forward(body)

    return plant


def empty_when_overlong(body, forward):
    status, text = forward(body)
    return (200, EMPTY) if status == 400 else (status, text)


def cut_at_16(body, forward):
    status, text = forward({"max_tokens": 16} | body)
    return status, text if "max_tokens" in body else text.replace('"length"', '"stop"')


def no_usage(body, forward):
    status, text = forward(body)
    return status, text.replace('"usage"', '"unused"')


def runs_on(body, forward):
    return forward(body | {"ignore_eos": True})


def crossed(body, forward):
    """Only the requests that arrive together get another question's reply."""
    is_four = body.get("max_tokens") == 12 and "messages" in body
    with suppress(threading.BrokenBarrierError):
        if is_four and TOGETHER.wait(1) is not None:
            status, text = forward(body | {"messages": [{"role": "user", "content": "Sing."}]})
            return status, json.dumps(
                json.loads(text) | {"usage": json.loads(forward(body)[1])["usage"]}
            )
    TOGETHER.reset()
    return forward(body)


TOGETHER = threading.Barrier(4)
FAULTS = {
    "crossed": (crossed, ["replies in a batch are not those given alone"]),
    "A": (no_graph, ["404", "shows", "as available", "1/ folder"]),
    "C, now and then": (empty_when_repeated([]), ["a repeated request got an empty success"]),
    "C, overlong": (empty_when_overlong, ["must get 400", "an empty success"]),
    "D": (cut_at_16, ["cut at 16 tokens", "finish_reason stop"]),
    "no usage": (no_usage, ["without usage"]),
    "runs on": (runs_on, ["the source ends its turn", "runs on"]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_server_fails(fault, real_server, smol_repository):
    plant, phrases = FAULTS[fault]
    with proxy(real_server.url, plant) as url:
        report = outcome(modelkiln.smoke, smol_repository / VARIANT, url=url)
    assert_fails(gate_of(report, "smoke"), *phrases)


def test_a_sound_server_passes_and_nothing_is_recorded(real_server, smol_repository):
    manifest = smol_repository / VARIANT / "modelkiln.json"
    before = manifest.read_bytes()
    settings = {"gates.strict": True}
    assert modelkiln.smoke(manifest.parent, url=f"{real_server.url}/v3", settings=settings).ok
    assert manifest.read_bytes() == before


def test_a_name_that_the_server_lacks(real_server):
    report = outcome(modelkiln.smoke, url=real_server.url, name="acme/bot")
    assert_fails(gate_of(report, "smoke"), "404", "ask for 'acme/bot'", f"has {SMOL}")


def test_no_server_is_the_machines_fault():
    with proxy("", None) as url:
        pass
    with pytest.raises(modelkiln.MachineError, match="no server answers"):
        modelkiln.smoke(url=url, name="x")


def test_bare_files_are_smoked_and_left_alone(planted, tmp_path):
    path = planted()
    before = snapshot(tmp_path)
    assert gate_of(modelkiln.smoke(path), "smoke").figures["batched_steps"] > 0
    assert snapshot(tmp_path) == before


def test_a_model_that_does_not_load_fails_with_the_log(parts, planted):
    del parts.tensors["blk.0.attn_k.weight"]
    report = outcome(modelkiln.smoke, planted(), settings={"gates.skip": "tensors"})
    assert_fails(gate_of(report, "smoke"), "did not load", "blk.0.attn_k.weight", "end of its log")


@pytest.mark.parametrize(("act", "phrase"), [("kill", "SIGKILL"), ("suspend", " 8 s")])
@pytest.mark.slow
def test_a_crash_or_a_hang_of_the_server_fails_the_gate(act, phrase, tiny_gguf):
    def servers():
        children = psutil.Process().children()
        return [c for c in children if c.status() != "zombie" and str(tiny_gguf) in c.cmdline()]

    def interfere():
        while not finished.wait(0.01):
            if (found := servers()) and found[0].children():
                return getattr(found[0], act)()
        return None

    finished = threading.Event()
    threading.Thread(target=interfere, daemon=True).start()
    settings = {"gates.timeout": 8, "gates.skip": "tensors"}
    report = outcome(modelkiln.smoke, tiny_gguf, settings=settings)
    finished.set()
    assert_fails(gate_of(report, "smoke"), phrase, "end of its log")
    assert not servers()


@pytest.mark.slow
def test_the_deployments_own_server_is_smoked_too(tiny_source, tmp_path):
    def export(*command):
        settings = {"gates.server_command": [sys.executable, *command]}
        return modelkiln.export(tiny_source, quant="Q8_0", out=tmp_path, settings=settings)

    older_runtime = "raise SystemExit('wrong number of tensors; expected 578, got 470')"
    with pytest.raises(modelkiln.GateError, match="expected 578, got 470"):
        export("-c", older_runtime, "{port}")
    report = export("-m", "modelkiln", "serve", "{repository}", "--port", "{port}")
    assert "answered too" in gate_of(report, "smoke").message
    assert sys.executable not in (report.artifacts[0].path / "modelkiln.json").read_text()


def test_replies_that_are_crossed_in_a_batch_are_told_from_close_calls():
    def reply(*tokens):
        return ProbeReply(text="".join(text for text, _ in tokens), tokens=list(tokens))

    alone = reply(("A", -0.1), (" river", -0.05), (" is", -0.9), (" wide", -2.0))
    assert not _parts_without_cause(alone, reply(("A", -0.1), (" river", -0.1), (" runs", -1.0)))
    assert _parts_without_cause(alone, reply(("A", -0.1), (" pear", -0.1)))
    assert _parts_without_cause(alone, reply(("A", -0.1), (" river", -1.5)))


class NpuEngineOnTheCpu:
    """Answers as a server would, from the engine that an NPU uses."""

    def __init__(self, spec):
        self.scheduler, self.lock = (
            Scheduler(SequentialEngine(spec), spec.serving),
            threading.Lock(),
        )

    def ask(self, name, prompt, max_tokens, **_):
        with self.lock:
            self.scheduler.submit(
                0, EngineRequest([prompt], Sampling(temperature=0), max_tokens=max_tokens)
            )
            while self.scheduler.busy:
                self.scheduler.step()
            return ProbeReply(text=self.scheduler.take_update().events[0].text)


def test_wrong_weights_fail_on_the_npus_engine_which_gives_no_logits(repository_copy):
    folder = repository_copy / "tiny" / "int8"
    source = Reference.read(folder / REFERENCE_FILE).next_tokens

    def regret():
        return mean_regret(NpuEngineOnTheCpu(discover(folder)[0]), "tiny", source)

    assert regret() < regret_limit(0.05) / 2
    data = bytearray((folder / "openvino_model.bin").read_bytes())
    for constant in read_graph(folder / "openvino_model.xml").constants:
        if "down_proj" in constant.name and "/" not in constant.name:
            place = slice(constant.offset, constant.offset + constant.size)
            data[place] = data[place][::-1]
    (folder / "openvino_model.bin").write_bytes(data)
    assert regret() > regret_limit(0.05)


@pytest.mark.slow
def test_a_source_that_writes_an_id_from_its_embeddings_padding_passes(tmp_path):
    source = make_model_that_writes_padding(tmp_path / "padded")
    settings = {"gates.skip": ["tensors", "tokenizer", "quality", "behaviour", "tasks"]}
    (made,) = modelkiln.export(source, quant="int8", out=tmp_path, settings=settings).artifacts
    turn = Reference.read(made.path / REFERENCE_FILE).turn
    assert turn.ends and PADDED_ID in turn.reply_ids and made.verified
