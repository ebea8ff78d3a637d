"""The figures of `quality` by which variants are compared."""

import modelkiln
from modelkiln.quantize.kl import measure_kl, scoring_spec
from modelkiln.source.stages import scores_for
from modelkiln.stages.run import start_run
from modelkiln_serve.model.settings import ServeOptions
from tests.support.verdicts import normalised


def test_the_tail_of_the_kl_and_the_scored_text_are_recorded(tiny_repository, tiny_source):
    gguf, ir = (a.figures("quality") for a in modelkiln.list_artifacts(tiny_repository).artifacts)
    assert gguf["kl"] < gguf["kl_p99"] < 100 * gguf["kl"]
    assert gguf["text_digest"] == ir["text_digest"]
    with normalised(tiny_source) as source, start_run(modelkiln.Progress()) as run:
        scores = scores_for(source, None, 512, run)
    spec = scoring_spec("gguf", tiny_repository / "tiny/Q8_0/tiny-Q8_0.gguf", "CPU", ServeOptions())
    assert measure_kl(spec, scores, short_windows=1)["text_digest"] != gguf["text_digest"]
