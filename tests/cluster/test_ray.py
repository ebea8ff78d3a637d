"""`export --ray` on two nodes: the head advertises the device, and the builder does not."""

import json
import secrets
import subprocess
import sys
from contextlib import contextmanager

import boto3
import pytest

import modelkiln
from modelkiln.cluster.exchange import exchange_at
from tests.cluster.nodes import RAY_SETTINGS, two_nodes, wait_for
from tests.destinations import servers
from tests.support.tiny import edit_json
from tests.support.verdicts import COMMAND, cli_json

pytestmark = pytest.mark.slow

OCCUPY = """
import ray, sys
ray.init(sys.argv[1])
actor = ray.remote(num_cpus=1, resources={"device:CPU": 1})(type("Occupant", (), {})).remote()
ray.get(actor.__ray_ready__.remote())
print("occupied", flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with pytest.MonkeyPatch.context() as patch, servers.moto_s3(folder) as s3:
        settings = RAY_SETTINGS | servers.AWS_SETTINGS | {"AWS_ENDPOINT_URL": f"http://{s3}"}
        settings |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        for key, value in settings.items():
            patch.setenv(key, value)
        with two_nodes(folder) as started:
            yield started


@contextmanager
def head_is_busy(cluster):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", OCCUPY, cluster.address], **pipes) as occupant:
        assert any("occupied" in line for line in occupant.stdout)
        yield


def start_export(cluster, *arguments, **options):
    command = [*COMMAND, "export", *arguments, "--ray", cluster.address, "--json"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, **options)


def test_the_cluster_listens_on_loopback_alone(cluster):
    sockets = (socket for process in cluster.processes() for socket in process.net_connections())
    hosts = {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"}
    assert hosts and hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_recipes_are_built_anywhere_and_proven_on_the_device(cluster, tiny_source, tmp_path):
    recipes = {
        "a": {"targets": [{"quant": "Q8_0"}, {"quant": "Q5_0", "gates": {"max_kl": 1e-9}}]},
        "b": {"name": "other", "targets": [{"quant": "Q8_0", "device": "GPU"}]},
    }
    for name, recipe in recipes.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"source": str(tiny_source)} | recipe))
    (s3 := boto3.client("s3")).create_bucket(Bucket="shared")
    with head_is_busy(cluster):
        places = "--out", tmp_path / "models", "--exchange", "s3://shared/kiln"
        driver = start_export(cluster, tmp_path, *places)
        wait_for(lambda: len(cluster.builder.entries("weights")) == 2 or driver.poll() is not None)
    report = json.loads(driver.communicate()[0])
    assert driver.returncode == 3
    good, bad = report["artifacts"]
    assert good["verified"] and not bad["path"]
    assert "failed the quality gate" in report["recipes"][0]["error"]
    assert "no node advertises device:GPU" in report["recipes"][1]["error"]
    assert cluster.builder.gates_run() == {"tensors", "tokenizer"}
    assert {"quality", "smoke"} <= cluster.head.gates_run()
    assert [a.served_name for a in modelkiln.validate(tmp_path / "models").artifacts] == [
        "tiny:Q8_0"
    ]
    assert "Contents" not in s3.list_objects_v2(Bucket="shared")


def test_a_target_too_large_for_every_node_is_refused(cluster, source_copy, tmp_path):
    edit_json(source_copy / "config.json", max_position_embeddings=2**24)
    settings = "--set", f"serve.context={2**24}", "--out", tmp_path / "models"
    code, report = cli_json("export", source_copy, "--ray", cluster.address, *settings)
    assert code == 3
    assert "the largest node with device:CPU offers 4.0 GB" in report["error"]


def test_a_wrong_token_is_a_message(cluster, tiny_source, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "wrong")
    code, report = cli_json("export", tiny_source, "--ray", cluster.address, "--out", tmp_path)
    assert code == 3
    assert f"cannot use Ray at {cluster.address}" in report["error"]


def test_a_task_survives_the_loss_of_its_node(cluster, source_copy, tmp_path):
    with head_is_busy(cluster):
        # Relative paths, which mean nothing to a node.
        options = "--quant=Q4_0", "--effort=fast", "--set=gates.skip=[behaviour,tasks]"
        driver = start_export(cluster, "source/tiny", *options, cwd=tmp_path)
        running = cluster.builder.cache / "weights"
        wait_for(lambda: any(running.glob("*.partial")) or driver.poll() is not None)
        cluster.kill_builder()
    report = json.loads(driver.communicate()[0])
    assert report["ok"] and report["artifacts"][0]["verified"]
    assert len(cluster.head.entries("weights")) == 1
    assert modelkiln.validate(tmp_path / "models").ok
    assert not list((tmp_path / "models/.modelkiln/exchange").iterdir())


def test_the_exchange_refuses_a_changed_file_and_a_folder_that_is_not_shared(tmp_path):
    exchange = exchange_at(str(tmp_path / "shared"))
    (tmp_path / "artifact").mkdir()
    (tmp_path / "artifact/weights").write_text("weights")
    with pytest.raises(modelkiln.MachineError, match="not the same place on every node"):
        exchange.check_shared()
    exchange.open()
    listing = exchange.put(tmp_path / "artifact")
    next((tmp_path / "shared").glob(f"*/{listing['weights']}")).write_text("wrights")
    with pytest.raises(modelkiln.MachineError, match="weights changed on its way"):
        exchange.get(listing, tmp_path / "received")
