"""`smoke`: started from the emitted config on the target device, a server answers correctly."""

from pathlib import Path

from modelkiln.common.findings import Findings
from modelkiln.gates.context import Subject
from modelkiln.gates.probes.by_task import probe_server
from modelkiln.gates.probes.expectations import Expectations
from modelkiln.gates.probes.servers import bundled_server, command_server
from modelkiln.repository.artifact import Artifact
from modelkiln_serve.catalog import discover
from modelkiln_serve.model.files import read_facts
from modelkiln_serve.model.settings import ServeOptions


def check(subject: Subject, findings: Findings) -> None:
    served = subject.root or (subject.artifact.folder if subject.artifact else subject.path)
    timeout, reference = subject.options.timeout, subject.reference
    # The plain name first: it is the one that every server has.
    names = subject.names[::-1] if subject.artifact else subject.names
    # Another tool's repository can hold models that are not being asked about.
    picked = {} if subject.artifact else {"name": names[0], "device": subject.device}
    options = ServeOptions() if subject.artifact else subject.serve
    spec = discover(served, name=picked.get("name"), device=picked.get("device"), options=options)[
        0
    ]
    expected = Expectations(
        names=names,
        context=spec.serving.context,
        task=spec.task,
        may_lack_template=not subject.manifest,
        max_tokens=spec.serving.max_tokens,
        turn=reference.turn if reference else None,
        # NPU pipelines take one request at a time and give no logits.
        batches=spec.serving.parallel > 1 and subject.device != "NPU",
        must_match_turn=subject.backend.logits_device(subject.device) != subject.device,
    )
    findings.device = subject.device
    arguments = [f"--{key}={value}" for key, value in picked.items()]
    arguments += [
        f"--set={k}={value}" for k, value in options.model_dump(exclude_none=True).items()
    ]
    with bundled_server(served, arguments, subject.run.folder, timeout) as server:
        probe_server(server, expected, findings)
    if subject.options.server_command and not findings.problems:
        _check_own_server(subject, served, expected, findings)


def _placeholders(subject: Subject, served: Path, name: str) -> dict[str, str]:
    artifact: Artifact | None = subject.artifact
    folder = subject.path if subject.path.is_dir() else subject.path.parent
    paths = {"repository": served, "artifact": artifact.folder if artifact else folder}
    return {key: str(path) for key, path in (paths | {"model": subject.path}).items()} | {
        "name": name
    }


def _check_own_server(
    subject: Subject, served: Path, expected: Expectations, findings: Findings
) -> None:
    """An older runtime in production can refuse what the bundled one takes."""
    command, own = subject.options.server_command, Findings()
    values = _placeholders(subject, served, expected.names[0])
    context = read_facts(subject.format, subject.path).shape.max_context
    folder, program = served if served.is_dir() else served.parent, Path(command[0]).name
    with command_server(
        command, values, folder, subject.run.folder, subject.options.timeout
    ) as server:
        probe_server(server, expected.of_another_server(context), own)
    findings.problems += [f"{program}: {problem}" for problem in own.problems]
    findings.warnings += [f"{program}: {warning}" for warning in own.warnings]
    findings.figures["server_command"] = program
    findings.summary += f"; {program} answered too"
