"""Real exports through every destination, and the programs that consume what is published."""

import json
import os
import shlex
import subprocess
import sys

import httpx
import pytest

import modelkiln
from tests.destinations import servers
from tests.support.artifacts import contents
from tests.support.programs import program
from tests.support.tiny import SMOL

pytestmark = pytest.mark.slow


def card_command(card, start):
    return shlex.split(next(line for line in card.splitlines() if line.startswith(start)))


def test_export_publish_pull_and_smoke(tiny_source, folder, hub, oci, s3, make_keys, tmp_path, cli):
    keys, models, recipe = make_keys(), tmp_path / "models", tmp_path / "recipe.yaml"
    targets, listed = [{"quant": "int8"}, {"quant": "Q8_0"}], ["published", hub.url, oci.url]
    recipe.write_text(
        json.dumps({"source": str(tiny_source), "targets": targets, "publish": listed})
    )
    made = cli("export", recipe, "--out", models, "--publish", s3.url, "--sign-key", keys.private)
    assert [len(entry["published"]) for entry in made.report["artifacts"]] == [4, 4]
    assert not any(str(tmp_path).encode() in data for data in contents(models).values())
    verifier = modelkiln.Verifier(keys.public)
    for destination in (folder, hub, oci, s3):
        pulled = tmp_path / f"from-{destination.kind}"
        modelkiln.pull(destination.url, pulled, verifier=verifier)
        assert contents(pulled) == contents(models)
    smoked = modelkiln.smoke(pulled).artifacts
    assert {(a.format, a.verified) for a in smoked} == {("openvino", True), ("gguf", True)}

    def signatures(key, exits):
        report = cli("validate", models, "--public-key", key, exits=exits).report
        return [(a["gates"][-1]["gate"], a["gates"][-1]["status"]) for a in report["artifacts"]]

    assert signatures(keys.public, 0) == [("signature", "passed")] * 2
    assert signatures(make_keys("other").public, 1) == [("signature", "failed")] * 2


def test_missing_rights_stop_an_export_before_it_converts(tiny_source, hub, models, monkeypatch):
    stages = []

    class Watching(modelkiln.Progress):
        def note(self, text):
            stages.append(text)

    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(modelkiln.MachineError, match="needs a token"):
        modelkiln.export(
            tiny_source, quant="int8", out=models, publish=hub.url, progress=Watching()
        )
    assert not any(text.startswith("Exporting") for text in stages) and contents(models) == {}


def test_llama_server_runs_the_hub_cards_command(tiny_repository, hub, tmp_path):
    modelkiln.publish(tiny_repository, hub.url)
    _, *arguments = card_command(hub.backend.read("acme/bot", "README.md").decode(), "llama-server")
    port = servers.free_port()
    command = [program("llama-server"), *arguments, "--host", "127.0.0.1", "--port", str(port)]
    env = {"LLAMA_CACHE": str(tmp_path / "cache"), "MODEL_ENDPOINT": hub.proxy.url}
    with servers.running(command, port, tmp_path / "log", env, "/health") as host:
        request = {"model": "tiny:Q8_0", "prompt": "Hello", "max_tokens": 3, "ignore_eos": True}
        reply = httpx.post(f"http://{host}/v1/completions", json=request, timeout=120).json()
    assert (reply["model"], reply["usage"]["completion_tokens"]) == ("tiny:Q8_0", 3)


def test_optimum_runs_the_hub_cards_code(tiny_repository, hub, tmp_path):
    modelkiln.publish(tiny_repository, hub.url)
    card = hub.backend.read("acme/bot", "README.md").decode()
    code = card.partition("```python\n")[2].partition("```")[0]
    code += "import torch\nprompt = torch.tensor([[5]])\n"
    code += "print(model.generate(prompt, min_new_tokens=3, max_new_tokens=3).shape[1])"
    env = os.environ | {"HF_HUB_CACHE": str(tmp_path / "cache"), "OPENVINO_TELEMETRY_OPTOUT": "1"}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert done.stdout.split()[-1:] == ["4"], done.stderr


def test_ollama_creates_a_model_from_the_modelfile_and_chats(
    smol_repository, oci, pulled, tmp_path
):
    ollama, port = program("ollama"), servers.free_port()
    modelkiln.publish(smol_repository, oci.url, variant="Q4_K_M")
    place = modelkiln.pull(oci.url, pulled).artifacts[0].path
    assert place == pulled / SMOL / "Q4_K_M"
    env = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "HOME": str(tmp_path)}
    env["OLLAMA_MODELS"] = str(tmp_path / "ollama")
    _, *create = card_command((place / "README.md").read_text(), "ollama create")
    with servers.running([ollama, "serve"], port, tmp_path / "log", env) as host:
        subprocess.run([ollama, *create], cwd=place, env=os.environ | env, check=True)
        question = "What is the capital of France? Answer in one short sentence."
        messages = [{"role": "user", "content": question}]
        options = {"temperature": 0, "num_predict": 100, "num_thread": 1}
        request = {"model": create[1], "messages": messages, "stream": False, "options": options}
        reply = httpx.post(f"http://{host}/api/chat", json=request, timeout=300).json()
    assert "Paris" in reply["message"]["content"] and reply["done_reason"] == "stop"
