"""`smoke` checks that a server started from the emitted config answers correctly on the device."""

from itertools import takewhile
from pathlib import Path

from modelkiln.common.findings import CannotRunError, Findings
from modelkiln.gates.context import GateContext
from modelkiln.gates.probes.client import ProbeError, Server
from modelkiln.gates.probes.encoder import probe_encoder
from modelkiln.gates.probes.expectations import Expectations
from modelkiln.gates.probes.next_tokens import mean_regret, regret_limit
from modelkiln.gates.probes.servers import command_server
from modelkiln.gates.probes.speed import LoadMeter, Speedometer
from modelkiln.gates.probes.text import TextProbes
from modelkiln.gates.probes.vision import probe_vision
from modelkiln.gates.subject import Subject
from modelkiln.source.reference import GreedyReply, Reference
from modelkiln.stages.cache import installed
from modelkiln_serve.common.cores import usable_cores
from modelkiln_serve.engines.support import why_sequential
from modelkiln_serve.model.task import TASKS


def check(ctx: GateContext, findings: Findings) -> None:
    _require_own_server(ctx, findings)
    subject, reference = ctx.subject, ctx.reference
    names, spec = subject.request_names, subject.served_spec()
    sequential = why_sequential(subject.format, subject.device, spec.task, spec.serving.state)
    expected = Expectations(
        names=names,
        context=spec.serving.context,
        task=spec.task,
        may_lack_template=not subject.task,
        max_tokens=spec.serving.max_tokens,
        turn=_turn_to_end(reference) if reference else None,
        batches=spec.serving.parallel > 1 and not sequential,
    )
    findings.device, server = subject.device, ctx.start_server()
    probe_server(server, expected, findings)
    findings.summary += f"; one request at a time, since {sequential}" if sequential else ""
    if reference and reference.next_tokens and not findings.problems:
        # With `quality` switched off, the user has accepted the weights, so this only warns.
        report = findings.warn if "quality" in ctx.options.skip else findings.fail
        regret = mean_regret(server, names[0], reference.next_tokens)
        findings.figures["regret"] = round(regret, 3)
        if regret > (limit := regret_limit(ctx.max_kl)):
            report(
                f"on {subject.device} the server picks tokens that the source finds unlikely (mean "
                f"regret {regret:.2f}, over {limit:.2f}): its weights or kernels are wrong"
            )
    if not findings.problems:
        findings.figures["runtime"] = _runtime_build(ctx)
        _measure_speed(ctx, Speedometer(server, expected), spec.serving.parallel, findings)
    if ctx.options.server_command and not findings.problems:
        ctx.server.close()  # The device may not hold both.
        _check_own_server(ctx, expected, findings)


def probe_server(server: Server, expected: Expectations, findings: Findings) -> None:
    """Sends a server the smoke requests that suit the model's task."""
    task = TASKS[expected.task]
    try:
        if task.is_encoder:
            probe_encoder(server, expected, findings)
            return
        probes = TextProbes(server, expected, findings)
        # The replies up to a failure are worth showing too.
        findings.figures["samples"] = probes.samples
        probes.run()
        if "image" in task.inputs:
            findings.figures["samples"] = probes.samples + probe_vision(server, expected, findings)
    except ProbeError as error:
        findings.fail(f"{error}{server.exit_details()}")


def _require_own_server(ctx: GateContext, findings: Findings) -> None:
    """Demands `gates.server_command` if the recipe had one, since a manifest never records it.

    If `smoke` has passed before, its absence is only a warning.
    """
    is_given = ctx.options.server_command or "server_command" in ctx.given_keys
    if is_given or not ctx.subject.recipe.own_server:
        return
    giving = "give it with --set gates.server_command"
    if not ctx.subject.has_passed("smoke"):
        raise CannotRunError(
            "the recipe names a server of its own", f"{giving}=COMMAND, or as [] to do without"
        )
    findings.warn(f"the recipe's own server was not tried again; {giving}=COMMAND")


def _turn_to_end(reference: Reference) -> GreedyReply | None:
    """Cuts the source's reply before any id from the embedding's padding.

    A model can write such an id, but no prompt may hold one. It writes the rest again itself.
    """
    if not (turn := reference.turn):
        return None
    ids = takewhile(lambda token: token < reference.info.tokenizer.size, turn.reply_ids)
    return turn.model_copy(update={"reply_ids": list(ids)})


def _measure_speed(
    ctx: GateContext, speedometer: Speedometer, parallel: int, findings: Findings
) -> None:
    meter = LoadMeter()
    speedometer.single(ctx.options.min_tokens_per_second, findings)
    speedometer.loaded(parallel, findings)
    under_load = meter.was_busy()
    findings.figures |= {"speed_device": ctx.subject.device, "threads": usable_cores()}
    findings.figures["under_load"] = under_load
    if under_load and findings.problems:
        findings.fail("other programs kept the machine busy, so try an idle one first")


def _runtime_build(ctx: GateContext) -> str:
    """Names the runtime's build. It is cached, as asking starts a second copy of the runtime."""
    describe = ctx.run.job(ctx.subject.runtime.describe, "the runtime", fresh=True)
    packages = installed(*ctx.subject.runtime.packages)
    return str(ctx.run.cached_json(("build", packages), lambda: describe()["build"]))


def _placeholders(subject: Subject, name: str) -> dict[str, str]:
    """Returns the values of the placeholders in `gates.server_command`."""
    folder = subject.artifact.folder if subject.artifact else _folder_of(subject.path)
    paths = {"repository": subject.served_path, "artifact": folder, "model": subject.path}
    return {key: str(path) for key, path in paths.items()} | {"name": name}


def _folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def _check_own_server(ctx: GateContext, expected: Expectations, findings: Findings) -> None:
    """Starts the user's `gates.server_command`, and sends it the same requests.

    An older runtime in production can refuse what the bundled one takes.
    """
    command, own = ctx.options.server_command, Findings()
    values = _placeholders(ctx.subject, expected.names[0])
    context = ctx.subject.facts().shape.max_context
    folder, program = _folder_of(ctx.subject.served_path), Path(command[0]).name
    with command_server(command, values, folder, ctx.run.folder, ctx.options.timeout) as server:
        probe_server(server, expected.of_another_server(context), own)
    findings.problems += [f"{program}: {problem}" for problem in own.problems]
    findings.warnings += [f"{program}: {warning}" for warning in own.warnings]
    findings.figures["server_command"] = program
    findings.summary += f"; {program} answered too"
