"""The composite action and the example pipelines. No runner is here, so its script runs in bash."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from modelkiln.cli.main import main
from modelkiln.commands.pull import pull
from modelkiln.destinations.signing import Verifier
from tests.support.artifacts import add_artifact
from tests.support.programs import program

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
ACTION = YAML(typ="safe").load(ROOT / "action.yml")
SCRIPTS = [step for step in ACTION["runs"]["steps"] if "run" in step]


def test_actionlint_accepts_the_workflow_and_its_use_of_the_action(tmp_path):
    for folder in (".git", ".github/workflows", "tools/modelkiln"):
        (tmp_path / folder).mkdir(parents=True)
    shutil.copy(ROOT / "action.yml", tmp_path / "tools/modelkiln")
    workflow, example = tmp_path / ".github/workflows/models.yml", ROOT / "examples/ci/github.yml"

    def lint(text):
        workflow.write_text(text)
        return subprocess.run([program("actionlint")], cwd=tmp_path, capture_output=True, text=True)

    assert (done := lint(example.read_text())).returncode == 0, done.stdout + done.stderr
    assert (
        'input "target" is not defined'
        in lint(example.read_text().replace("destination:", "target:")).stdout
    )


@pytest.mark.parametrize("step", SCRIPTS, ids=lambda step: step["name"])
def test_scripts_pass_shellcheck_and_hold_no_expression(step):
    assert "${{" not in step["run"]
    subprocess.run(
        [program("shellcheck"), "--shell=bash", "-"], input=step["run"].encode(), check=True
    )


def test_the_gitlab_example_uses_real_options():
    jobs = YAML(typ="safe").load(ROOT / "examples/ci/gitlab.yml")
    script = "\n".join(line for stage in jobs["stages"] for line in jobs[stage]["script"])
    commands = [shlex.split(line) for line in re.findall(r"\$KILN ([^;\n]+)", script)]
    contexts = [main.commands[name].make_context(name, words) for name, *words in commands]
    assert [one.info_name for one in contexts] == ["export", "smoke", "pull", "compare", "publish"]
    subprocess.run(["bash", "-n"], input=script.encode(), check=True)


def test_the_examples_build_llama_cpp_for_the_gpu_that_they_prove_on():
    job = YAML(typ="safe").load(ROOT / "examples/ci/gitlab.yml")["smoke"]
    assert (
        re.match("nvidia/cuda:.*-devel-", job["image"])
        and "CUDA=on" in job["variables"]["CMAKE_ARGS"]
    )
    steps = YAML(typ="safe").load(ROOT / "examples/ci/github.yml")["jobs"]["smoke"]["steps"]
    assert (
        "CUDA=on" in next(step for step in steps if step.get("id") == "kiln")["with"]["cmake-args"]
    )


def test_the_examples_keep_the_weights_from_other_readers():
    first = YAML(typ="safe").load(ROOT / "examples/ci/github.yml")["jobs"]["build"]["steps"][0]
    assert first["if"] == "github.event.repository.visibility != 'private'"
    assert subprocess.run(["bash", "-ec", first["run"]], capture_output=True).returncode == 1
    gitlab = YAML(typ="safe").load(ROOT / "examples/ci/gitlab.yml")
    assert gitlab["default"]["artifacts"]["access"] == "developer"


def environment_of(step, inputs, python):
    values = {f"inputs.{name}": value for name, value in inputs.items()}
    values["steps.python.outputs.python-path"] = str(python)
    return {name: values[value.strip("${} ")] for name, value in step["env"].items()}


@pytest.fixture
def action(tmp_path):
    """Runs the action's last step as a runner would, with this environment as the installed one."""
    temp = tmp_path / "runner"
    (temp / "modelkiln/bin").mkdir(parents=True)
    (temp / "modelkiln/bin/modelkiln").symlink_to(Path(sys.executable).with_name("modelkiln"))

    def run(exits=0, **inputs):
        given = {name: spec.get("default", "") for name, spec in ACTION["inputs"].items()}
        given |= {name.replace("_", "-"): str(value) for name, value in inputs.items()}
        step = SCRIPTS[-1]
        env = environment_of(step, given, sys.executable)
        env |= {"RUNNER_TEMP": str(temp), "GITHUB_OUTPUT": str(temp / "output")}
        command = ["bash", "-eo", "pipefail", "-c", step["run"]]
        assert subprocess.run(command, env=os.environ | env, cwd=tmp_path).returncode == exits
        reports = Path((temp / "output").read_text().splitlines()[-1].removeprefix("reports="))
        assert (reports / "junit.xml").stat().st_size and (reports / "report.html").stat().st_size
        assert not list(temp.glob("modelkiln-key*"))
        return json.loads((reports / "report.json").read_text())

    return run


def test_the_action_publishes_and_signs_and_inputs_stay_text(action, models, pulled, make_keys):
    add_artifact(models)
    add_artifact(models, "int4")
    keys, place = make_keys(), "-out $(touch ran) `touch ran`; 'a' \"b\" *"
    arguments = "--variant\r\n  int4\n\n"
    key = keys.private.read_text()
    action(command="publish", destination=place, sign_key=key, arguments=arguments)
    report = pull(models.parent / place, pulled, verifier=Verifier(keys.public))
    assert [entry.variant for entry in report.artifacts] == ["int4"]
    assert not (models.parent / "ran").exists()


@pytest.mark.parametrize(
    "inputs", [{"source": "./absent.yaml"}, {"command": "smoke", "path": "absent"}]
)
def test_the_action_fails_with_the_command_and_keeps_its_reports(action, inputs):
    assert "absent" in action(exits=2, **inputs)["error"]


def test_the_example_takes_a_gguf_through_its_three_jobs(
    action, tiny_source, tiny_repository, tmp_path
):
    """`tiny_repository` leaves these weights in the cache."""
    (tmp_path / "recipes").mkdir()
    recipe = {"source": str(tiny_source), "targets": [{"quant": "Q8_0", "effort": "fast"}]}
    recipe["gates"] = {"skip": ["tensors", "tokenizer", "quality", "behaviour", "tasks"]}
    (tmp_path / "recipes/tiny.yaml").write_text(json.dumps(recipe))
    text = (ROOT / "examples/ci/github.yml").read_text().replace("${{ matrix.recipe }}", "tiny")
    jobs = YAML(typ="safe").load(text.replace("hf://", "hub/").replace("Q4_K_M", "Q8_0"))["jobs"]
    steps = (step for job in jobs.values() for step in job["steps"])
    export, smoke, pull, compare, publish = (
        step["with"] | {"sign-key": ""} for step in steps if step.get("uses") == "./tools/modelkiln"
    )
    assert export["gguf"] and smoke["gguf"]
    for inputs in (export, smoke, publish):
        report = action(**inputs)
        # upload-artifact leaves hidden files behind.
        shutil.rmtree(tmp_path / "models/.modelkiln", ignore_errors=True)
    assert report["artifacts"][0]["verified"]
    action(**pull)
    assert len(action(**compare)["artifacts"]) == 2


# Like a self-hosted runner's Python, it cannot start without its library.
FAKE_PYTHON = """#!/bin/sh
case ":$LD_LIBRARY_PATH:" in *":$TOOL/lib:"*) ;; *) exit 127 ;; esac
case "$*" in
  "-m venv "*) mkdir -p "$3/bin" && cp "$0" "$3/bin/python" ;;
  "-m pip cache dir") echo /cache ;;
  "-m pip install "*--force-reinstall*gguf.txt) echo "$4" >>"$TOOL/builds" ;;
esac
"""


def test_llama_cpp_is_built_anew_for_another_cpu_or_backend(tmp_path):
    def write_program(name, text):
        (tmp_path / "bin").mkdir(exist_ok=True)
        (tmp_path / "bin" / name).write_text(text)
        (tmp_path / "bin" / name).chmod(0o755)

    def caches_after_installing(cpu, cmake_args=""):
        write_program("uname", f"#!/bin/sh\necho Linux {cpu}\n")
        inputs = {"command": "smoke", "gguf": "true", "cmake-args": cmake_args}
        env = environment_of(SCRIPTS[0], inputs, tmp_path / "bin/python")
        env |= {"PATH": f"{tmp_path}/bin:{os.defpath}", "GITHUB_ACTION_PATH": str(ROOT)}
        env |= dict.fromkeys(("RUNNER_TEMP", "TOOL"), str(tmp_path))
        subprocess.run(["bash", "-eo", "pipefail", "-c", SCRIPTS[0]["run"]], env=env, check=True)
        return (tmp_path / "builds").read_text().split()

    write_program("python", FAKE_PYTHON)
    (first,) = caches_after_installing("one")
    assert first.startswith("--cache-dir=/cache/llama-cpp/")
    assert caches_after_installing("one") == [first]
    assert len(set(caches_after_installing("another"))) == 2
    assert len(set(caches_after_installing("another", "-DGGML_CUDA=on"))) == 3
    assert len(caches_after_installing("another")) == 3
