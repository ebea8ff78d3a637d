"""`smoke` checks that a server started from the emitted config answers correctly on the device."""

from itertools import takewhile
from pathlib import Path

from modelkiln.common.findings import CannotRunError, Findings
from modelkiln.gates.context import GateContext
from modelkiln.gates.probes.by_task import probe_server
from modelkiln.gates.probes.client import Server
from modelkiln.gates.probes.expectations import Expectations
from modelkiln.gates.probes.next_tokens import mean_regret, regret_limit
from modelkiln.gates.probes.servers import command_server
from modelkiln.gates.probes.speed import LoadMeter, Speedometer
from modelkiln.repository.artifact import Artifact
from modelkiln.repository.consumers import is_listed
from modelkiln.source.reference import GreedyReply, Reference
from modelkiln.stages.cache import installed
from modelkiln_serve.catalog import discover
from modelkiln_serve.common.cores import usable_cores
from modelkiln_serve.engines.support import why_sequential
from modelkiln_serve.model.files import read_facts
from modelkiln_serve.model.spec import ModelSpec


def _served_path(ctx: GateContext) -> Path:
    """Returns the path to serve: the trial repository if it lists the model, else the model.

    In a stored repository, the plain name may belong to another variant.
    """
    if not ctx.artifact:
        return ctx.root or ctx.path
    is_trial = not ctx.sealed and is_listed(ctx.artifact.manifest)
    return ctx.root if ctx.root and is_trial else ctx.artifact.folder


def start_server(ctx: GateContext, *settings: str) -> Server:
    """Starts the bundled server with these `serve` settings, unless the last gate left it so."""
    arguments = [f"--set={setting}" for setting in settings]
    if not ctx.artifact:
        # Another tool's repository can hold models that are not being asked about.
        own = (f"--set={k}={v}" for k, v in ctx.serve.model_dump(exclude_none=True).items())
        arguments += [f"--name={ctx.names[0]}", f"--device={ctx.device}", *own]
    return ctx.server.get(_served_path(ctx), arguments, ctx.run.folder, ctx.options.timeout)


def served_model(ctx: GateContext) -> tuple[list[str], ModelSpec]:
    """Returns the names to ask the bundled server for, and the spec that it runs."""
    if ctx.artifact:
        # The plain name first: it is the one that every server has.
        return ctx.names[::-1], discover(_served_path(ctx))[0]
    found = discover(_served_path(ctx), name=ctx.names[0], device=ctx.device, options=ctx.serve)
    return ctx.names, found[0]


def check(ctx: GateContext, findings: Findings) -> None:
    _require_own_server(ctx, findings)
    served, reference = _served_path(ctx), ctx.reference
    names, spec = served_model(ctx)
    sequential = why_sequential(ctx.format, ctx.device, spec.task, spec.serving.state)
    expected = Expectations(
        names=names,
        context=spec.serving.context,
        task=spec.task,
        may_lack_template=not ctx.manifest,
        max_tokens=spec.serving.max_tokens,
        turn=_turn_to_end(reference) if reference else None,
        batches=spec.serving.parallel > 1 and not sequential,
    )
    findings.device, server = ctx.device, start_server(ctx)
    probe_server(server, expected, findings)
    findings.summary += f"; one request at a time, since {sequential}" if sequential else ""
    if reference and reference.next_tokens and not findings.problems:
        # Whoever switches `quality` off has chosen to ship whatever the weights are.
        report = findings.warn if "quality" in ctx.options.skip else findings.fail
        regret = mean_regret(server, names[0], reference.next_tokens)
        findings.figures["regret"] = round(regret, 3)
        if regret > (limit := regret_limit(ctx.max_kl)):
            report(
                f"on {ctx.device} the server picks tokens that the source finds unlikely (mean "
                f"regret {regret:.2f}, over {limit:.2f}): its weights or kernels are wrong"
            )
    if not findings.problems:
        findings.figures["runtime"] = _runtime_build(ctx)
        _measure_speed(ctx, Speedometer(server, expected), spec.serving.parallel, findings)
    if ctx.options.server_command and not findings.problems:
        ctx.server.close()  # The device may not hold both.
        _check_own_server(ctx, served, expected, findings)


def _require_own_server(ctx: GateContext, findings: Findings) -> None:
    """Demands `gates.server_command` if the recipe had one, since a manifest never records it.

    If `smoke` has passed before, its absence is only a warning.
    """
    is_given = ctx.options.server_command or "server_command" in ctx.asked
    if is_given or not ctx.artifact or not ctx.artifact.recipe.own_server:
        return
    earlier, giving = ctx.artifact.manifest.gate("smoke"), "give it with --set gates.server_command"
    if not earlier or earlier.status != "passed":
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
    findings.figures |= {"speed_device": ctx.device, "threads": usable_cores()}
    findings.figures["under_load"] = under_load
    if under_load and findings.problems:
        findings.fail("other programs kept the machine busy, so try an idle one first")


def _runtime_build(ctx: GateContext) -> str:
    """Names the runtime's build. It is cached, as asking starts a second copy of the runtime."""
    describe = ctx.run.job(ctx.runtime.describe, "the runtime", fresh=True)
    packages = installed(*ctx.runtime.packages)
    return str(ctx.run.cached_json(("build", packages), lambda: describe()["build"]))


def _placeholders(ctx: GateContext, served: Path, name: str) -> dict[str, str]:
    artifact: Artifact | None = ctx.artifact
    folder = ctx.path if ctx.path.is_dir() else ctx.path.parent
    paths = {"repository": served, "artifact": artifact.folder if artifact else folder}
    return {key: str(path) for key, path in (paths | {"model": ctx.path}).items()} | {"name": name}


def _check_own_server(
    ctx: GateContext, served: Path, expected: Expectations, findings: Findings
) -> None:
    """Starts the user's `gates.server_command`, and sends it the same requests.

    An older runtime in production can refuse what the bundled one takes.
    """
    command, own = ctx.options.server_command, Findings()
    values = _placeholders(ctx, served, expected.names[0])
    context = read_facts(ctx.format, ctx.path).shape.max_context
    folder, program = served if served.is_dir() else served.parent, Path(command[0]).name
    with command_server(command, values, folder, ctx.run.folder, ctx.options.timeout) as server:
        probe_server(server, expected.of_another_server(context), own)
    findings.problems += [f"{program}: {problem}" for problem in own.problems]
    findings.warnings += [f"{program}: {warning}" for warning in own.warnings]
    findings.figures["server_command"] = program
    findings.summary += f"; {program} answered too"
