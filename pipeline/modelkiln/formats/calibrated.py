"""The stages of a calibrated build, as a format's backend calls them."""

import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from modelkiln.common.wording import grouped
from modelkiln.formats.base import Build, RuntimeJobs
from modelkiln.quantize import jobs
from modelkiln.quantize.inputs import Calibration, Rewrite, Windows
from modelkiln.source.reference import ModelInfo
from modelkiln.source.stages import compute_source_outputs
from modelkiln_serve.common.errors import InputError

SEARCH_TEXTS = Path(__file__).with_name("texts")


def calibration_of(build: Build) -> Calibration:
    source, options = build.source, build.target.calibration
    return Calibration(
        source.folder, source.fingerprint, source.trust_remote_code, **options.model_dump()
    )


def calibration_windows(build: Build) -> Windows:
    calibration = calibration_of(build)
    label = "Reading the calibration text" if calibration.text else "Sampling calibration text"
    windows = build.run.job(jobs.steps.windows, "making calibration text", label)(calibration)
    tokens = sum(map(len, windows))
    if tokens < calibration.tokens / 2:
        build.notices.append(
            f"the calibration text gave {tokens} tokens of the {calibration.tokens} asked for"
        )
    return windows


def _hessians_folder(build: Build) -> Path:
    """They depend on no format, so targets share them; they go when the source's folder does."""
    calibration = calibration_of(build)
    key = hashlib.sha256(repr(calibration).encode()).hexdigest()[:16]
    return build.source.folder.parent / f"sensitivity-{key}"


def _collect_hessians(build: Build) -> None:
    windows, folder = calibration_windows(build), _hessians_folder(build)
    if folder.is_dir():
        return
    partial = build.scratch / folder.name
    partial.mkdir()
    collect = build.run.job(jobs.steps.collect_hessians, "calibrating", "Collecting Hessians")
    collect(calibration_of(build), windows, partial)
    shutil.move(partial, folder)


def solver_applies(build: Build) -> bool:
    if build.target.effort == "best" and not build.info.is_text_decoder:
        build.notices.append(
            "the stock quantizer did every tensor: `best` takes text decoders only"
        )
        return False
    return build.target.effort == "best"


def quantize_accurately(
    build: Build, rewrite: Rewrite, kind: Callable[[Rewrite], Any], runtime: RuntimeJobs
) -> None:
    """`effort: best`, from a full-precision file to the finished one."""
    run, target = build.run, build.target
    arguments = calibration_of(build), rewrite, kind, _hessians_folder(build)
    if target.max_size:
        check = run.job(jobs.steps.check_budget, "the solver", "Checking the budget")
        check(*arguments, target.max_size)
    _collect_hessians(build)
    scores = (
        compute_source_outputs(build.source, build.info, None, run, SEARCH_TEXTS)
        if target.max_kl
        else None
    )
    solve = run.job(jobs.steps.solve, "the solver", f"Solving for {target.quant}")
    left = solve(*arguments, runtime.window_logits, scores)
    for reason in dict.fromkeys(left.values()):
        names = [name for name in left if left[name] == reason]
        build.notices.append(
            f"the stock quantizer did {len(names)} tensors, since {reason}: {grouped(names)}"
        )


def check_model_calibrates(info: ModelInfo, calibrates: bool) -> None:
    """`effort: best` alone is no such demand: it falls back to the stock quantizer, and says so."""
    if calibrates and not info.is_text_decoder:
        raise InputError(
            f"this target needs calibration, which takes text decoders only, not a model for "
            f"{info.task}; choose a plain quant"
        )
