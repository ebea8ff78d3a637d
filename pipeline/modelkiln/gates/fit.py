"""`fit`: weights, KV cache and working memory fit the device's budget."""

from modelkiln.common.findings import Findings
from modelkiln.gates.context import Subject
from modelkiln_serve.engines.memory import fit_model
from modelkiln_serve.model.files import read_facts

_PLOT_POINTS = 8


def check(subject: Subject, findings: Findings) -> None:
    facts, options = read_facts(subject.format, subject.path), subject.serve
    if subject.manifest:
        served = subject.manifest.serving
        options = options.model_copy(update=served.model_dump(include={"context", "parallel"}))
    elif not options.context and (tuned_for := facts.purpose.max_input):
        options = options.model_copy(update={"context": min(tuned_for, facts.shape.max_context)})
    fit = fit_model(subject.format, subject.device, facts.shape, facts.weight_bytes, options)
    contexts = (facts.shape.max_context * n // _PLOT_POINTS for n in range(1, _PLOT_POINTS + 1))
    curve = [[context, fit.load.total(context, fit.parallel)] for context in contexts]
    findings.device = subject.device
    findings.figures = {**fit.figures(), "memory_by_context": curve}
    findings.summary = fit.describe()
    if not fit.fits:
        findings.fail(fit.describe())
