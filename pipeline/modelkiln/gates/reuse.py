"""Caches a slow gate's pass, for the same files, settings, runtime and device."""

import os
import platform
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from modelkiln.formats import RUNTIMES
from modelkiln.gates.context import GateContext
from modelkiln.gates.table import GATES, GateName
from modelkiln.repository.admission import comparable_fields
from modelkiln.stages.cache import installed
from modelkiln.stages.run import Run
from modelkiln_serve.common.cores import usable_cores
from modelkiln_serve.common.host_memory import host_memory
from modelkiln_serve.engines import require_device
from modelkiln_serve.model.manifest import GateResult
from modelkiln_serve.model.settings import Format

_SERVER_PACKAGES = ("fastapi", "starlette", "uvicorn", "jinja2", "numpy", "pillow")
_RUNTIME_SETTINGS = ("GGML_", "LLAMA_", "OV_", "OPENVINO_", "ONEDNN_", "DNNL_", "LD_", "DYLD_")
_FILE = "result.json"


def earlier_pass(key: object, run: Run) -> GateResult | None:
    entry = run.lookup("gates", key)
    return GateResult.model_validate_json((entry / _FILE).read_bytes()) if entry else None


def keep_pass(key: object, result: GateResult, run: Run) -> None:
    saved = result.model_dump_json().encode()
    run.stage("gates", key, lambda folder: (folder / _FILE).write_bytes(saved))


def result_key(name: GateName, ctx: GateContext) -> object | None:
    """Returns everything that a gate's result depends on, or None if it cannot be reused."""
    gate, manifest = GATES[name], ctx.subject.manifest
    # Nothing here can tell whether the user's own server has changed.
    if not manifest or not gate.cached or (name == "smoke" and ctx.options.server_command):
        return None
    device = ctx.subject.device if gate.on_device else "CPU"
    return (
        name,
        comparable_fields(manifest, "gates"),
        ctx.options.model_dump(exclude={"text", *GATES["cases"].limits}),
        ctx.source.scores if ctx.source and gate.needs_scores else None,
        ctx.build_notices,
        [case.text for case in ctx.source.own_texts]
        if ctx.source and name == "tokenizer"
        else None,
        runtime_identity(ctx.subject.format, device),
    )


def runtime_identity(format: Format, device: str) -> object:
    """Returns what identifies the runtime here: its build, its settings and the hardware."""
    return (
        installed(*RUNTIMES[format].packages, *_SERVER_PACKAGES),
        {key: value for key, value in os.environ.items() if key.startswith(_RUNTIME_SETTINGS)},
        machine(),
        # The runtimes do not give a driver's version, and a new driver comes with a new boot.
        device != "CPU" and (require_device(format, device), psutil.boot_time()),
    )


@cache
def machine() -> list[object]:
    processor = [platform.node()]
    with suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        telling = ("model name", "flags", "Features", "CPU part")
        processor = [line for line in first if line.startswith(telling)] or processor
    system = platform.system(), platform.release(), platform.python_version()
    return [system, processor, usable_cores(), host_memory()]
