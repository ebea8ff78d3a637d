"""`fit` checks that the weights, the KV cache and the working memory fit the device's budget."""

from modelkiln.common.findings import Findings
from modelkiln.gates.context import GateContext
from modelkiln_serve.engines.memory import fit_model

_PLOT_POINTS = 8


def check(ctx: GateContext, findings: Findings) -> None:
    subject = ctx.subject
    facts, options = subject.facts(), subject.fit_options
    if not options.context and (tuned_for := facts.task_config.max_input):
        options = options.model_copy(update={"context": min(tuned_for, facts.shape.max_context)})
    fit = fit_model(subject.format, subject.device, facts.shape, facts.weight_bytes, options)
    contexts = (facts.shape.max_context * n // _PLOT_POINTS for n in range(1, _PLOT_POINTS + 1))
    curve = [[context, fit.estimate.sides(context, fit.parallel)[0]] for context in contexts]
    findings.device = subject.device
    findings.figures = {**fit.figures(), "memory_by_context": curve}
    findings.summary = fit.describe()
    if not fit.fits:
        findings.fail(fit.describe())
