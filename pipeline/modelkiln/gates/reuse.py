"""A slow gate's pass holds again for the same bytes, settings, runtime and device."""

import os
import platform
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from modelkiln.gates.context import GateContext
from modelkiln.repository.admission import comparable_fields
from modelkiln.stages.cache import installed
from modelkiln_serve.common.cores import usable_cores
from modelkiln_serve.common.host_memory import host_memory
from modelkiln_serve.engines import require_device
from modelkiln_serve.model.manifest import GateResult

_SLOW_GATES = ("tensors", "tokenizer", "quality", "smoke")
_ON_THE_DEVICE = ("quality", "smoke")
_SERVER_PACKAGES = ("fastapi", "starlette", "uvicorn", "jinja2", "numpy", "pillow")
_RUNTIME_SETTINGS = ("GGML_", "LLAMA_", "OV_", "OPENVINO_", "ONEDNN_", "DNNL_", "LD_", "DYLD_")
_FILE = "result.json"


def earlier_or_new(name: str, ctx: GateContext, run_gate: Callable[[], GateResult]) -> GateResult:
    # Nothing here can tell whether the user's own server has changed.
    own_server = name == "smoke" and ctx.options.server_command
    if ctx.reused is None or name not in _SLOW_GATES or own_server:
        return run_gate()
    inputs = _inputs(name, ctx)
    if entry := ctx.run.lookup("gates", inputs):
        ctx.reused.append(f"gate {name}")
        return GateResult.model_validate_json((entry / _FILE).read_bytes())
    result = run_gate()
    if result.status == "passed":
        saved = result.model_dump_json().encode()
        ctx.run.stage("gates", inputs, lambda folder: (folder / _FILE).write_bytes(saved))
    return result


def _inputs(name: str, ctx: GateContext) -> object:
    assert ctx.manifest
    device = ctx.device if name in _ON_THE_DEVICE else "CPU"
    return (
        name,
        comparable_fields(ctx.manifest, "gates"),
        ctx.options.model_dump(exclude={"text"}),
        ctx.scores if name == "quality" else None,
        ctx.build_notices,
        installed(*ctx.backend.runtime_packages, *_SERVER_PACKAGES),
        {key: value for key, value in os.environ.items() if key.startswith(_RUNTIME_SETTINGS)},
        machine(),
        # The runtimes do not give a driver's version, and a new driver comes with a new boot.
        device != "CPU" and (require_device(ctx.format, device), psutil.boot_time()),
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
