"""Describes what a server should do for a model, and has the checks that all tasks share."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from modelkiln.common.findings import Findings
from modelkiln.gates.probes.client import ProbeError, Server, StatusError
from modelkiln.source.reference import GreedyReply
from modelkiln_serve.model.settings import Task


@dataclass(frozen=True)
class Expectations:
    """What the probes expect of a server for one model."""

    names: list[str]
    context: int | None
    task: Task = "chat"
    may_lack_template: bool = False
    """Whether the task `chat` may turn out to be `completion`, as for another tool's model."""
    max_tokens: int | None = None
    turn: GreedyReply | None = None
    """The source's reply to a short question, which shows where a turn must end."""
    batches: bool = False
    """Whether concurrent requests must share decode steps."""
    bundled: bool = True
    """Whether it is the bundled server, which is held to stricter rules."""

    @property
    def own_name(self) -> str:
        """Returns the name with a variant if there is one, since the plain name can move."""
        return next((name for name in self.names if ":" in name), self.names[0])

    def of_another_server(self, context: int | None) -> "Expectations":
        """Relaxes them for another server, which may know only one name and has its own limits."""
        return replace(self, names=self.names[:1], context=context, batches=False, bundled=False)


def first_answer(server: Server, name: str, ask: Callable[[], object]) -> None:
    """Sends a first request under /v1 or /v3, and keeps the prefix that works.

    If neither does, it raises a ProbeError that explains why the name gets no answer.
    """
    prefixes, refusals = list(server.prefixes), {}
    for prefix in prefixes:
        server.prefixes = [prefix]
        try:
            ask()
            return
        except StatusError as error:
            refusals[prefix] = error
    server.prefixes = prefixes
    # The refusal that counts is from where the routes are. Older OpenVINO Model Server releases
    # have no model list to tell by, and have them under /v3.
    real = next((prefix for prefix in prefixes if server.get(f"{prefix}/models")), max(prefixes))
    raise ProbeError(f"{refusals[real]}{_why_unknown(server, name, refusals[real])}")


def _why_unknown(server: Server, name: str, error: StatusError) -> str:
    listed = server.listed_names()
    if error.status == 404 and name in listed:
        return (
            f"; the server shows {name!r} as available but has no completion route for it, "
            "as when an IR sits in a classic 1/ folder with no graph.pbtxt"
        )
    if listed and name not in listed:
        return f"; clients ask for {name!r}, and the server has {', '.join(listed[:10])}"
    return ""


def check_overlong_prompt(
    expected: Expectations, ask: Callable[[str], str], findings: Findings
) -> None:
    """Checks that a prompt beyond the context is refused. `ask` returns the reply to a text."""
    if expected.context is None:
        findings.warn("its context is unknown without PATH, so no overlong prompt was sent")
        return
    try:
        reply = ask("a b " * (expected.context // 2 + 32))
    except StatusError as error:
        if error.status not in (400, 413, 422):
            # Another server only gets a warning for the wrong status, since it did refuse.
            report = findings.fail if expected.bundled else findings.warn
            report(f"an overlong prompt must get 400, and {error}")
    else:
        outcome = "a reply, so it was silently cut" if reply else "an empty success"
        findings.fail(f"an overlong prompt must get 400, and got {outcome}")


def check_wrong_name(
    expected: Expectations, ask: Callable[[str], object], findings: Findings
) -> None:
    """Checks that a request for an unknown model is refused."""
    # llama-server with one model answers to any name, and its router refuses with 400.
    report = findings.fail if expected.bundled else findings.warn
    try:
        ask("no-such-model")
    except StatusError as error:
        if error.status != 404 and (expected.bundled or error.status != 400):
            report(f"a wrong name must get 404, and {error}")
    else:
        report("it answers under any name, so a client's wrong name would go unnoticed")
