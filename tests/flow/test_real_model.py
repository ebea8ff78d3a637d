"""The main job, on SmolLM2-135M-Instruct."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

import modelkiln
from modelkiln.gates.probes.servers import command_server
from tests.support.gguf_files import gguf_parts
from tests.support.programs import program
from tests.support.tiny import SMOL
from tests.support.verdicts import COMMAND, assert_fails, statuses, verdict

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def answer(client, name):
    reply = client.chat.completions.create(
        model=name, messages=QUESTION, temperature=0, max_tokens=24
    )
    return reply.choices[0].message.content


def test_both_formats_pass_every_gate(smol_repository):
    report = modelkiln.list_artifacts(smol_repository)
    assert [a.served_name for a in report.artifacts] == [f"{SMOL}:Q4_K_M", f"{SMOL}:int4"]
    for index, artifact in enumerate(report.artifacts):
        assert list(statuses(report, index).values()) == ["passed"] * 11
        assert artifact.tensors == 272


def test_the_manifest_records_the_commit_and_no_local_path(smol_repository, private_cache):
    manifest = json.loads((smol_repository / SMOL / "int4" / "modelkiln.json").read_text())
    assert re.fullmatch("[0-9a-f]{40}", manifest["source"]["commit"])
    assert manifest["source"]["license"] == "apache-2.0"
    assert manifest["recipe"]["target"]["group_size"] == 64
    for file in (smol_repository / SMOL).glob("*/*"):
        with file.open("rb") as opened:
            start = opened.read(2**23)
        assert str(private_cache).encode() not in start, file
        assert f"{Path.home()}/".encode() not in start, file


def test_the_plan_predicts_the_size(smol_repository):
    for made in modelkiln.list_artifacts(smol_repository).artifacts:
        actual = json.loads((made.path / "modelkiln.json").read_text())["weight_bytes"]
        planned = modelkiln.plan(SMOL, quant=made.quant).artifacts[0]
        assert planned.bytes == pytest.approx(actual, rel=0.03)
        assert planned.tensors == 272


def test_serve_answers_both_variants_and_batches_eight_clients(smol_repository, tmp_path):
    command = [*COMMAND, "serve", str(smol_repository), "--port", "{port}"]
    with command_server(command, {}, tmp_path, tmp_path, 600) as server:
        client = client_of(server)
        assert "Paris" in answer(client, SMOL)
        for name in (f"{SMOL}:int4", f"{SMOL}:Q4_K_M"):
            with ThreadPoolExecutor(8) as pool:
                assert all("Paris" in text for text in pool.map(answer, [client] * 8, [name] * 8))
            steps, tokens = (
                float(
                    re.search(rf'{metric}{{model="{name}"}} (\S+)', server.get("/metrics").text)[1]
                )
                for metric in ("decode_steps_total", "generated_tokens_total")
            )
            assert tokens > 2 * steps


@pytest.mark.slow
def test_llama_server_answers_under_every_configured_name(smol_repository, tmp_path):
    llama_server = program("llama-server")
    root = shutil.copytree(smol_repository, tmp_path / "models")
    settings = {"targets.0.variant": "my-q8", "gates.skip": ["quality", "behaviour", "tasks"]}
    modelkiln.export(SMOL, quant="Q8_0", out=root, settings=settings)
    command = [llama_server, "--models-preset", "llama-server.ini", "--port", "{port}"]
    with command_server(command, {}, root, tmp_path, 600) as server:
        for name in (SMOL, f"{SMOL}:Q4_K_M", f"{SMOL}:my-q8"):
            assert "Paris" in answer(client_of(server), name)
        props = server.get_json(f"/props?model={SMOL}")
        assert props["default_generation_settings"]["n_ctx"] == 4096
        assert modelkiln.smoke(root / SMOL / "my-q8", url=server.url).ok


def test_two_swapped_middle_layers_fail_at_four_bits(smol_repository, tmp_path):
    parts = gguf_parts(next((smol_repository / SMOL / "Q4_K_M").glob("*.gguf")))
    for name in [name for name in parts.tensors if name.startswith("blk.14.")]:
        other = name.replace(".14.", ".15.")
        parts.tensors[name], parts.tensors[other] = parts.tensors[other], parts.tensors[name]
    result = verdict(parts.write(tmp_path / "swapped.gguf"), "quality", SMOL)
    assert_fails(result, "model.layers.14.", "holds the source's model.layers.15.")


def test_a_group_size_that_does_not_divide_is_refused_with_the_valid_ones():
    with pytest.raises(modelkiln.InputError, match=r"576.*valid sizes: 64, 32"):
        modelkiln.plan(SMOL, settings={"targets.0.group_size": 128})


def test_an_npu_gets_symmetric_weights_and_a_group_size_it_takes():
    target = modelkiln.plan(SMOL, device="NPU").artifacts[0].plan["target"]
    assert (target["symmetric"], target["group_size"]) == (True, -1)
