"""Exit codes, `--json`, the summary, and what the Hub's refusals become."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from modelkiln.stages.package_index import download_archive
from modelkiln_serve.common.errors import MachineError
from tests.support.artifacts import add_artifact
from tests.support.tiny import SMOL
from tests.support.verdicts import cli, cli_json


def test_export_prints_one_object_and_ignores_the_users_own_modules(tiny_source, tmp_path):
    for name in ("serve.py", "pipeline.py"):
        (tmp_path / name).write_text("raise SystemExit('the wrong module')")
    script = os.path.join(os.path.dirname(sys.executable), "modelkiln")  # noqa: PTH118, PTH120
    command = [script, "export", tiny_source, "--format", "gguf", "--name", "acme/bot", "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["ok"], report["error"]) == (True, None)
    (artifact,) = report["artifacts"]
    assert artifact["served_name"] == "acme/bot:Q4_K_M"
    assert artifact["path"] == str(tmp_path / "models/acme/bot/Q4_K_M")
    assert (artifact["name"], artifact["variant"], artifact["tensors"]) == (
        "acme/bot",
        "Q4_K_M",
        20,
    )
    assert artifact["bytes"] > 10**6
    assert artifact["gates"][0].keys() >= {"gate", "status", "message", "warnings"}
    assert "Gate smoke" in done.stderr


def test_the_summary_has_the_gates_and_the_commands(tiny_repository):
    summary = cli("list", tiny_repository).stdout
    for phrase in (
        "tiny:int8",
        "smoke      passed",
        f"modelkiln serve {tiny_repository}",
        f"ovms --config_path {tiny_repository / 'config.json'}",
        "--rest_bind_address 127.0.0.1",
        "llama-server --models-preset llama-server.ini",
    ):
        assert phrase in summary


@pytest.mark.parametrize(
    ("arguments", "code", "phrase"),
    [
        (["validate", "broken.gguf"], 1, "cut short"),
        (["export"], 2, "SOURCE"),
        (["export", "a/b", "--set", "oops"], 2, "KEY=VALUE"),
        (["export", "a/b", "--quant", "int5"], 2, "did you mean"),
        (["export", "absent.yaml"], 2, "absent.yaml"),
        (["export", "./absent"], 2, "is not a folder"),
        (["export", "broken.gguf"], 2, "weights file"),
        (["validate", "."], 1, "cut short"),
        (["list", "absent"], 2, "does not exist"),
        (["serve", ".", "--set", "serve.contxt=1"], 2, "serve.context"),
        (["export", "a/b", "--device", "GPU.9"], 3, "--defer-smoke"),
    ],
)
def test_exit_codes(arguments, code, phrase, tmp_path):
    (tmp_path / "broken.gguf").write_bytes(b"GGUF\x03\0\0")
    returned, report = cli_json(*arguments, cwd=tmp_path)
    assert (returned, report["ok"]) == (code, False)
    assert phrase in report["error"]


def test_doctor():
    code, report = cli_json("doctor")
    assert code == 0
    assert all("CPU" in runtime["devices"] for runtime in report["machine"]["runtimes"].values())
    assert report["machine"]["runtimes"]["gguf"]["features"]


def test_the_parent_process_loads_no_heavy_library(tiny_repository):
    code = (
        "import sys, modelkiln, modelkiln.cli.main; assert 'pydantic' not in sys.modules; "
        "modelkiln.validate(sys.argv[1]); "
        "assert not {'torch', 'transformers', 'openvino', 'llama_cpp'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tiny_repository], check=True)


def test_plan_downloads_no_weights_and_only_what_it_needs(tmp_path):
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path)}
    url = f"https://huggingface.co/{SMOL}/tree/main"
    code, report = cli_json("plan", url, "--format", "gguf", env=environment)
    plan = report["artifacts"][0]["plan"]
    assert (code, plan["context"], plan["parameters"]) == (0, 4096, 134_515_008)
    assert plan["download_bytes"] > 269_000_000
    assert sum(file.stat().st_size for file in tmp_path.glob("*/blobs/*")) < 5_000_000


def test_a_cached_model_needs_no_network(smol_repository):
    code, report = cli_json("plan", SMOL, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert code == 0, report["error"]


@pytest.fixture
def refusing_hub(tmp_path):
    """Answers /api/models/<status>/<error code> with those."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, code = self.path.partition("?")[0].split("/")[3:5]
            self.send_response(int(status))
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        yield os.environ | {"HF_ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path)}
        server.shutdown()


@pytest.mark.parametrize(
    ("model", "code", "phrase"),
    [
        ("403/GatedRepo", 3, "accept its terms"),
        ("404/RepoNotFound", 2, "check the spelling"),
        ("404/RevisionNotFound", 2, "has no revision"),
        ("403/Forbidden", 3, "check the id and your access"),
    ],
)
@pytest.mark.slow
def test_the_hubs_refusals(model, code, phrase, refusing_hub):
    returned, report = cli_json("plan", model, env=refusing_hub)
    assert returned == code
    assert phrase in report["error"]


def test_a_toolchain_archive_must_have_its_pinned_digest(tmp_path, monkeypatch):
    (tmp_path / "tool-1.tar.gz").write_bytes(b"")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    of_nothing = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
    download_archive("tool", "tool-1.tar.gz", of_nothing, tmp_path / "out")
    with pytest.raises(MachineError, match="not the pinned one"):
        download_archive("tool", "tool-1.tar.gz", "0" * 64, tmp_path / "out")


def test_a_name_that_the_terminal_cannot_show_is_escaped(tmp_path):
    add_artifact(tmp_path, name="模型")
    done = cli("list", tmp_path, env=os.environ | {"PYTHONIOENCODING": "latin-1"})
    assert done.returncode == 0 and r"\u6a21\u578b:Q4_K_M" in done.stdout
