"""Runs `smoke --url`, which probes a server that is already running. Nothing is recorded."""

import os
import re
from contextlib import closing
from pathlib import Path

import httpx

from modelkiln.cases.reading import cases_for
from modelkiln.common.case_result import CaseResult
from modelkiln.common.findings import Findings
from modelkiln.common.progress import SILENT, Progress
from modelkiln.gates import cases
from modelkiln.gates.context import GateContext
from modelkiln.gates.find_models import CheckOptions, find_models, report_on
from modelkiln.gates.probes.client import ProbeError, Server
from modelkiln.gates.probes.expectations import Expectations
from modelkiln.gates.probes.speed import Speedometer
from modelkiln.gates.runner import as_result, refuse_unused_keys
from modelkiln.gates.smoke import probe_server
from modelkiln.gates.subject import Subject
from modelkiln.gates.table import GateName
from modelkiln.recipe.keys import GateOptions
from modelkiln.reports.report import ArtifactReport, Report
from modelkiln.stages.run import Run, start_run
from modelkiln_serve.common.errors import InputError, KilnError, MachineError
from modelkiln_serve.configs.repository import configured_entries
from modelkiln_serve.model.digest import combined_digest, file_sha256, model_files, short_digest
from modelkiln_serve.model.manifest import GateResult


def smoke_url(
    url: str, path: Path | None, asked: CheckOptions, progress: Progress = SILENT
) -> Report:
    """Probes a server for the models at `path`, or without one for those that it lists."""
    options = asked.gates({})
    running: list[GateName] = ["smoke", "cases"] if options.cases else ["smoke"]
    refuse_unused_keys(asked.gate_keys, running, "does not run with these arguments")
    server = _connect(url, options.timeout)
    with start_run(progress) as run, closing(server.http):
        listed, report = server.listed_names(), Report()
        if not path:
            names = [asked.name] if asked.name else listed
            if not names:
                raise InputError("the server lists no model; say which to ask for with --name")
            for name in names:
                context = asked.serve({}).context
                expected = Expectations([name], context, may_lack_template=True, bundled=False)
                gates, results = _probe(server, expected, {}, options, run)
                entry = ArtifactReport(
                    name=name, variant="", served_name=name, path=None, gates=gates
                )
                report.artifacts.append(entry.with_cases(results))
            return report.checked()
        found = find_models(path, asked, run)
        contexts = [item for item in found if isinstance(item, GateContext)]
        models = [ctx.subject for ctx in contexts]
        report.artifacts += [item for item in found if not isinstance(item, GateContext)]
        # OpenVINO Model Server and llama-server each serve one format of a repository.
        served = {s.format for s in models if set(_configured_names(s)) <= set(listed)}
        for ctx, model in zip(contexts, models, strict=True):
            if served and model.format not in served:
                message = f"this server has no {model.format} model of the repository"
                gates, results = [GateResult(gate="smoke", status="skipped", message=message)], []
            else:
                expected = _expectations(ctx, asked.name, listed)
                # A plain name is one of the variants', and which one is the server's choice.
                meant = {n: [m for m in models if n in m.names] or [model] for n in expected.names}
                gates, results = _probe(server, expected, meant, options, run)
            report.artifacts.append(report_on(model, gates).with_cases(results))
        return report.checked()


def _probe(
    server: Server,
    expected: Expectations,
    meant: dict[str, list[Subject]],
    options: GateOptions,
    run: Run,
) -> tuple[list[GateResult], list[CaseResult]]:
    """Runs `smoke` and any cases. `meant` lists the models that may stand behind each name."""
    name, smoked, judged = expected.names[0], Findings(), Findings()
    own = cases_for(expected.task, options.cases) if options.cases else None
    with run.step(f"Asking for {name}") as advance:
        probe_server(server, expected, smoked)
        _check_digests(server, meant, smoked)
        try:
            if options.min_tokens_per_second and not smoked.problems:
                Speedometer(server, expected).single(options.min_tokens_per_second, smoked)
            if own and not smoked.problems:
                answers = cases.ask_all(server, name, expected.task, own, advance)
                cases.conclude(cases.judged(own.cases, answers, run), options, judged)
        except ProbeError as error:
            smoked.fail(str(error))
    gates = [as_result("cases", judged, options.strict)] if judged.cases else []
    return [*gates, as_result("smoke", smoked, options.strict)], judged.cases


def _check_digests(server: Server, meant: dict[str, list[Subject]], findings: Findings) -> None:
    """Fails if the server reports a digest that is none of the expected models'."""
    states = server.get_json("/v1/config")
    told = {n: s.get("digest") for n in meant if isinstance(s := states.get(n), dict)}
    for name, digest in told.items():
        if digest and digest not in (wanted := list(map(_digest, meant[name]))):
            findings.fail(
                f"the server runs other weights as {name}: {short_digest(str(digest))}, not "
                f"{short_digest(wanted[0])}; reload it with POST /v1/config/reload or SIGHUP"
            )
    if any(told.values()):
        findings.summary += "; it runs these very weights"
    elif meant:
        findings.summary += "; it tells no digest, so it may run other weights"


def _digest(subject: Subject) -> str:
    if subject.manifest:
        return subject.manifest.digest
    files = model_files(subject.path, subject.facts().projector)
    return combined_digest(map(file_sha256, files))


def _connect(url: str, timeout: float) -> Server:
    match = re.fullmatch(r"(.*?)(/v[13])?(/(chat/)?completions)?/*", url.strip())
    base = match[1] if match else url
    base = base if "://" in base else f"http://{base}"
    prefixes = ["/v3", "/v1"] if match and match[2] == "/v3" else ["/v1", "/v3"]
    try:
        server = Server(base, timeout, prefixes, os.environ.get("MODELKILN_API_KEY"))
        status = server.http.get(f"{prefixes[0]}/models", timeout=min(timeout, 30)).status_code
    except (httpx.InvalidURL, httpx.UnsupportedProtocol) as error:
        raise InputError("--url takes an address such as http://127.0.0.1:8000") from error
    except httpx.HTTPError as error:
        where = server.http.base_url.netloc.decode()
        raise MachineError(f"no server answers at {where} ({type(error).__name__})") from error
    if status in (401, 403):
        raise MachineError(f"the server answered {status}; put its key in MODELKILN_API_KEY")
    return server


def _configured_names(subject: Subject) -> list[str]:
    """Returns the model's names in its repository's config, or else its own names."""
    if subject.artifact and subject.root:
        for entry in configured_entries(subject.root):
            ours = [name for name in subject.names if name in entry.names]
            if ours and entry.path.resolve() == subject.path.resolve():
                return ours
    return subject.names


def _expectations(ctx: GateContext, name: str | None, listed: list[str]) -> Expectations:
    subject = ctx.subject
    names = [name] if name else _configured_names(subject)
    if not name and not subject.root:
        # No config fixes the name, so any of its own will do.
        names = [own for own in names if own in listed][:1] or names[:1]
    try:
        shape = subject.facts().shape
    except KilnError:
        shape = None
    return Expectations(
        names=names,
        context=shape.max_context if shape else None,
        task=subject.task or (shape.task if shape else "chat"),
        may_lack_template=not subject.task,
        max_tokens=subject.serve.max_tokens,
        turn=ctx.reference.turn if ctx.reference else None,
        bundled=False,
    )
