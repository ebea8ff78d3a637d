"""The stages of a calibrated build, as a format's backend calls them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from modelkiln.common.wording import grouped
from modelkiln.formats.base import Build, RuntimeJobs
from modelkiln.quantize import jobs
from modelkiln.quantize.inputs import SEARCH_TEXTS, Calibration, Rewrite, Windows
from modelkiln.source.prompts import quality_texts
from modelkiln.source.reference import ModelInfo
from modelkiln.source.stages import compute_outputs
from modelkiln.stages.cache import installed, key_of
from modelkiln_serve.common.errors import InputError


def calibration_of(build: Build) -> Calibration:
    source, options = build.source, build.target.calibration
    return Calibration(
        source.folder, source.fingerprint, source.trust_remote_code, **options.model_dump()
    )


def calibration_windows(build: Build) -> tuple[Windows, list[str]]:
    """With a notice if the user's text is short."""
    calibration = calibration_of(build)
    label = "Preparing the calibration text"
    windows = build.run.job(
        jobs.steps.windows, "making calibration text", label, paths=build.source.paths
    )(calibration)
    tokens = sum(map(len, windows))
    notice = f"the calibration text gave {tokens} tokens of the {calibration.tokens} asked for"
    return windows, [notice] if tokens < calibration.tokens / 2 else []


def _work_folder(build: Build) -> Path:
    """For the Hessians and the solved matrices. Targets that calibrate alike share it."""
    options, tools = build.target.calibration.model_dump(), installed("torch", "transformers")
    return build.run.unfinished.folder(key_of((build.source.identity, options, tools)))


def _collect_hessians(build: Build, windows: Windows) -> None:
    if (done := _work_folder(build) / "collected").exists():
        return
    collect = build.run.job(
        jobs.steps.collect_hessians, "calibrating", "Collecting Hessians", paths=build.source.paths
    )
    collect(calibration_of(build), windows, done.parent)
    done.touch()


def solver_applies(build: Build) -> bool:
    return build.target.effort == "best" and build.source.info.is_decoder


def quantize_accurately(
    build: Build, rewrite: Rewrite, kind: Callable[[Rewrite], Any], runtime: RuntimeJobs
) -> list[str]:
    """`effort: best`, from a full-precision file to the finished one. Returns notices."""
    run, target = build.run, build.target
    arguments = calibration_of(build), rewrite, kind, _work_folder(build)
    if target.max_size:
        check = run.job(
            jobs.steps.check_budget, "the solver", "Checking the budget", paths=build.source.paths
        )
        check(*arguments, target.max_size)
    windows, notices = calibration_windows(build)
    _collect_hessians(build, windows)
    texts = quality_texts(None, SEARCH_TEXTS)
    scores = compute_outputs(build.source, texts, run) if target.max_kl else None
    solve = run.job(
        jobs.steps.solve, "the solver", f"Solving for {target.quant}", paths=build.source.paths
    )
    left = solve(*arguments, runtime.window_logits, scores)
    for reason in dict.fromkeys(left.values()):
        names = [name for name in left if left[name] == reason]
        notices.append(
            f"the stock quantizer did {len(names)} tensors, since {reason}: {grouped(names)}"
        )
    return notices


def check_model_calibrates(info: ModelInfo, calibrates: bool) -> None:
    """`effort: best` alone is no such demand: it falls back to the stock quantizer, and says so."""
    if calibrates and not info.is_decoder:
        raise InputError(
            f"this target needs calibration, which takes decoders only, not a model for "
            f"{info.task}; choose a plain quant"
        )
