"""The unmodified lm-evaluation-harness scores a served 8-bit file as it scores the source."""

import json
import os
import subprocess
import sys

import pytest

from tests.serve.harness import Server, spec_of
from tests.support.harness_tasks import require_harness, write_capitals

pytestmark = pytest.mark.slow

# What the `lm_eval` command calls, without the seconds that it takes to list its own tasks.
RUN = """
import json, sys
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager
folder, models, output = json.loads(sys.argv[1])
manager = TaskManager(include_path=folder, include_defaults=False)
found = {}
for name, (kind, arguments) in models.items():
    results = simple_evaluate(
        kind, arguments, manager.all_tasks, device="cpu", task_manager=manager, bootstrap_iters=0
    )
    found[name] = {key: results[key] for key in ("results", "samples")}
open(output, "w").write(json.dumps(found, default=str))
"""


@pytest.fixture(scope="module")
def scored(tiny_repository, tiny_source, tmp_path_factory):
    require_harness()
    folder, formats = tmp_path_factory.mktemp("harness"), ("gguf", "openvino")
    specs = [spec_of(tiny_repository, format, f"tiny:{format}") for format in formats]
    with Server(folder, specs) as server:
        url = f"base_url={server.wait_ready().url}/v1/completions,max_length=512"
        models = {
            # An API's window is two tokens shorter than its `max_length`.
            "source": ("hf", f"pretrained={tiny_source},dtype=float32,max_length=510"),
            "gguf": ("local-completions", f"model=tiny:gguf,{url},tokenizer_backend=remote"),
            "openvino": (
                "local-completions",
                f"model=tiny:openvino,{url},tokenizer={tiny_source},tokenizer_backend=huggingface,"
                "batch_size=4,num_concurrent=2",
            ),
        }
        plan = [str(write_capitals(folder / "tasks")), models, str(output := folder / "out.json")]
        offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder), "NO_PROXY": "127.0.0.1"}
        command = [sys.executable, "-c", RUN, json.dumps(plan)]
        done = subprocess.run(command, env=os.environ | offline, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(output.read_text())


def responses(results, task):
    return [each for sample in results["samples"][task] for each in sample["filtered_resps"]]


def test_multiple_choice_agrees(scored, model):
    ours, theirs = (responses(scored[name], "choose") for name in (model, "source"))
    assert [each[0] for each in ours] == pytest.approx([each[0] for each in theirs], abs=0.25)
    ours, theirs = (scored[name]["results"]["choose"]["acc,none"] for name in (model, "source"))
    assert ours == pytest.approx(theirs, abs=0.11)


def test_generated_text_agrees(scored, model):
    ours, theirs = (responses(scored[name], "write") for name in (model, "source"))
    # A model of random weights has near ties, which 8 bits can turn.
    assert all(theirs) and sum(map(str.__eq__, ours, theirs)) >= 5


def test_the_perplexity_of_a_text_longer_than_the_context_agrees(scored, model):
    ours, theirs = (responses(scored[name], "read") for name in (model, "source"))
    assert ours == pytest.approx(theirs, rel=0.002)
