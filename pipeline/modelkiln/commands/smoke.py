"""`smoke` proves models on this machine's device, or probes a running server."""

from pathlib import Path

from modelkiln.commands import Settings, StrPath
from modelkiln.common.progress import SILENT, Progress
from modelkiln.flow.probe_url import smoke_url
from modelkiln.flow.smoke import smoke_path
from modelkiln.gates.find_models import CheckOptions
from modelkiln.reports.report import Report
from modelkiln_serve.common.errors import InputError


def smoke(
    path: StrPath | None = None,
    *,
    url: str | None = None,
    name: str | None = None,
    device: str | None = None,
    settings: Settings = None,
    progress: Progress = SILENT,
) -> Report:
    """Proves the models at `path` on their devices; with `url`, probes that server instead."""
    asked = CheckOptions(name, device, settings or {})
    if "text" in asked.gate_keys:
        raise InputError("gates.text is scored by the source too; use `validate --source`")
    if url:
        return smoke_url(url, Path(path) if path else None, asked, progress)
    if not path:
        raise InputError("give the PATH of a model or repository, or the --url of a server")
    return smoke_path(Path(path), asked, progress)
