"""A job: NNCF's weight compression."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import nncf
import openvino

from modelkiln.formats.openvino.logits import decoder_inputs
from modelkiln.quantize.inputs import Windows
from modelkiln.recipe.model import Target


def _dataset(model: Any, windows: Windows) -> Any:
    wanted = {name for port in model.inputs for name in port.names}

    def inputs(window: list[int]) -> dict[str, Any]:
        return {name: value for name, value in decoder_inputs(window).items() if name in wanted}

    return nncf.Dataset(windows, inputs)


@contextmanager
def _kernels_compiled_once() -> Iterator[None]:
    """NNCF compiles the same small model again for each tensor, which takes half of its time.

    It does so because a result shares memory with its request; a new request is remedy enough.
    These names are private, so an NNCF without them runs as it is.
    """
    kernels: Any = None
    with suppress(ImportError):
        kernels = import_module("nncf.openvino.optimized_functions.models")
    infer, cache = (getattr(kernels, name, None) for name in ("_infer_ov_model", "OV_MODEL_CACHE"))
    if not (infer and cache):
        yield
        return

    def infer_on_a_new_request(parameters: Any, compiled: Any, inputs: Any) -> Any:
        compiled._infer_request = None
        return infer(parameters, compiled, inputs)

    kernels._infer_ov_model, cache.disable = infer_on_a_new_request, lambda: None
    try:
        yield
    finally:
        kernels._infer_ov_model = infer
        del cache.disable


def compressed(
    source: Path, target: Target, windows: Windows | None = None, keeps_mxfp4: bool = False
) -> Any:
    """`windows` are for AWQ (Lin et al. 2023, arXiv:2306.00978) and scale estimation."""
    mode = f"{target.quant}_{'sym' if target.symmetric else 'asym'}"
    # NNCF spares RoPE's frequencies only in the graphs that it recognises.
    rope = nncf.IgnoredScope(patterns=[r".*\.rotary_emb\w*/"], validate=False)
    options: dict[str, Any] = {"ignored_scope": rope}
    if target.quant == "int4":
        options |= {"group_size": target.group_size, "ratio": target.ratio}
        if target.on_npu:
            options["backup_mode"] = nncf.BackupMode.INT8_SYM
    model = openvino.Core().read_model(source)
    if keeps_mxfp4:
        users = (op.friendly_name for op in model.get_ops() if op.inputs())
        others = nncf.IgnoredScope([n for n in users if ".experts/" not in n], validate=False)
        mxfp4 = nncf.CompressWeightsMode.MXFP4
        model = nncf.compress_weights(model, mode=mxfp4, all_layers=True, ignored_scope=others)
    if windows:
        options |= {"awq": target.awq, "scale_estimation": target.scale_estimation}
        options |= {"dataset": _dataset(model, windows), "subset_size": len(windows)}
        return nncf.compress_weights(model, mode=nncf.CompressWeightsMode(mode), **options)
    with _kernels_compiled_once():
        return nncf.compress_weights(model, mode=nncf.CompressWeightsMode(mode), **options)


def compress(
    source: Path, output: Path, target: Target, windows: Windows | None, keeps_mxfp4: bool = False
) -> None:
    openvino.save_model(
        compressed(source, target, windows, keeps_mxfp4), output, compress_to_fp16=False
    )
