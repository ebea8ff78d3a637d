"""`smoke`: started from the emitted config on the target device, a server answers correctly."""

from pathlib import Path

from modelkiln.common.findings import Findings
from modelkiln.gates.context import GateContext
from modelkiln.gates.probes.by_task import probe_server
from modelkiln.gates.probes.expectations import Expectations
from modelkiln.gates.probes.servers import bundled_server, command_server
from modelkiln.repository.artifact import Artifact
from modelkiln_serve.catalog import discover
from modelkiln_serve.model.files import read_facts
from modelkiln_serve.model.settings import ServeOptions


def check(ctx: GateContext, findings: Findings) -> None:
    served = ctx.root or (ctx.artifact.folder if ctx.artifact else ctx.path)
    timeout, reference = ctx.options.timeout, ctx.reference
    # The plain name first: it is the one that every server has.
    names = ctx.names[::-1] if ctx.artifact else ctx.names
    # Another tool's repository can hold models that are not being asked about.
    picked = {} if ctx.artifact else {"name": names[0], "device": ctx.device}
    options = ServeOptions() if ctx.artifact else ctx.serve
    spec = discover(served, name=picked.get("name"), device=picked.get("device"), options=options)[
        0
    ]
    expected = Expectations(
        names=names,
        context=spec.serving.context,
        task=spec.task,
        may_lack_template=not ctx.manifest,
        max_tokens=spec.serving.max_tokens,
        turn=reference.turn if reference else None,
        # NPU pipelines take one request at a time and give no logits.
        batches=spec.serving.parallel > 1 and ctx.device != "NPU",
        must_match_turn=ctx.backend.logits_device(ctx.device) != ctx.device,
    )
    findings.device = ctx.device
    arguments = [f"--{key}={value}" for key, value in picked.items()]
    arguments += [
        f"--set={k}={value}" for k, value in options.model_dump(exclude_none=True).items()
    ]
    with bundled_server(served, arguments, ctx.run.folder, timeout) as server:
        probe_server(server, expected, findings)
    if ctx.options.server_command and not findings.problems:
        _check_own_server(ctx, served, expected, findings)


def _placeholders(ctx: GateContext, served: Path, name: str) -> dict[str, str]:
    artifact: Artifact | None = ctx.artifact
    folder = ctx.path if ctx.path.is_dir() else ctx.path.parent
    paths = {"repository": served, "artifact": artifact.folder if artifact else folder}
    return {key: str(path) for key, path in (paths | {"model": ctx.path}).items()} | {"name": name}


def _check_own_server(
    ctx: GateContext, served: Path, expected: Expectations, findings: Findings
) -> None:
    """An older runtime in production can refuse what the bundled one takes."""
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
