"""`serve.kv_cache`, from the recipe to the engines and to other servers' configs."""

import pytest

import modelkiln
from modelkiln.repository.consumers import render_configs
from modelkiln.repository.consumers.ollama import render_modelfile
from modelkiln.repository.consumers.ovms_graph import render_graph
from modelkiln_serve.catalog import discover
from modelkiln_serve.configs.llama_server import PRESETS_FILE, read_presets
from modelkiln_serve.configs.ovms import GRAPH_FILE, read_graph
from modelkiln_serve.engines import load_engine
from modelkiln_serve.engines.base import Sampling
from modelkiln_serve.model.manifest import read_manifest
from modelkiln_serve.model.settings import ServeOptions
from tests.serve.harness import spec_of


def narrowed(manifest):
    serving = manifest.serving.model_copy(update={"kv_cache": "q8"})
    return manifest.model_copy(update={"serving": serving})


def test_8_bits_change_the_logprobs_a_little(tiny_repository, model):
    def logprob(kv_cache):
        engine = load_engine(spec_of(tiny_repository, model, "m", kv_cache=kv_cache), 1)
        engine.start(0, list(range(100, 500)), Sampling(temperature=0, seed=0, logprobs=0), 1)
        while not (events := engine.step()):
            pass
        return events[0].logprob

    wide, narrow = logprob("f16"), logprob("q8")
    assert narrow != wide and narrow == pytest.approx(wide, abs=0.2)


def test_the_configs_carry_it_and_drop_it_again(repository_copy):
    gguf, ir = (read_manifest(repository_copy / "tiny" / one) for one in ("Q8_0", "int8"))
    presets, graph = repository_copy / PRESETS_FILE, repository_copy / "tiny/int8" / GRAPH_FILE
    for change, expected in ((narrowed, "q8"), (lambda same: same, None)):
        presets.write_bytes(render_configs(repository_copy, [change(gguf)])[PRESETS_FILE])
        graph.write_bytes(render_graph(change(ir)))
        assert read_presets(presets)[0].kv_cache == read_graph(graph, "m").kv_cache == expected
        assert {spec.serving.kv_cache for spec in discover(repository_copy)} == {expected or "f16"}
    assert b"OLLAMA_KV_CACHE_TYPE=q8_0" in render_modelfile(narrowed(gguf))


def test_a_setting_overrides_the_artifacts_own(tiny_repository):
    found = discover(tiny_repository, options=ServeOptions(kv_cache="q8"))
    assert {spec.serving.kv_cache for spec in found} == {"q8"}
    with pytest.raises(modelkiln.InputError, match="'f16' or 'q8'"):
        modelkiln.serve(tiny_repository, settings={"serve.kv_cache": "q4"})
