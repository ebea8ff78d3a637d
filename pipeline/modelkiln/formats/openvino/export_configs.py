"""Corrects optimum-intel's export configs where they do not suit transformers' own code.

It runs inside the exporter's jobs.
"""

from typing import Any

import optimum.exporters.openvino.model_configs  # noqa: F401  (registers the architectures)
from optimum.exporters.openvino.model_patcher import OVDecoderModelPatcher, register_ov_batched_mm
from optimum.exporters.tasks import TasksManager
from packaging.version import Version

from modelkiln_serve.model.settings import Task
from modelkiln_serve.model.task import TASKS


class _AllExpertsPatcher(OVDecoderModelPatcher):  # type: ignore[misc]
    """Computes every expert, since a trace would fix the choice among them."""

    def __enter__(self) -> None:
        super().__enter__()
        register_ov_batched_mm(self)


_PATCHERS_FOR_TRANSFORMERS_OWN_CODE = {
    # optimum-intel's patcher slices the 16-bit experts, and the graph then holds other numbers.
    "afmoe": _AllExpertsPatcher,
    # optimum-intel's patcher is written for the code that the first checkpoints shipped with.
    "deepseek_v3": _AllExpertsPatcher,
}


def _with_one_past_length(generator: Any) -> Any:
    """Returns a dummy-input generator that gives every layer a past of the same length.

    Gemma 4's own gives pasts of two lengths, which its decoder refuses when exported alone.
    """

    def generate(self: Any, *arguments: Any, **options: Any) -> Any:
        self.sliding_window = self.sequence_length
        return generator.generate(self, *arguments, **options)

    return type(generator.__name__, (generator,), {"generate": generate})


def limits(config: Any) -> tuple[str | None, str | None]:
    stated = (getattr(config, f"{bound}_TRANSFORMERS_VERSION", None) for bound in ("MIN", "MAX"))
    oldest, newest = (str(limit) if limit else None for limit in stated)
    return oldest, newest


def export_config(model_type: str, task: Task, own_code: bool) -> Any:
    """Returns optimum-intel's export config class for a model type, with our corrections.

    Raises KeyError or ValueError if there is none.
    """
    config = TasksManager.get_exporter_config_constructor(
        exporter="openvino",
        model_type=model_type,
        task=TASKS[task].optimum_task,
        library_name="transformers",
    ).func
    oldest, newest = limits(config)
    # Gemma 4 inherits Gemma 3's upper limit, which lies below its own lower one.
    if oldest and newest and Version(newest) < Version(oldest):
        config.MAX_TRANSFORMERS_VERSION = None
    if not own_code and (patcher := _PATCHERS_FOR_TRANSFORMERS_OWN_CODE.get(model_type)):
        config._MODEL_PATCHER, config.MAX_TRANSFORMERS_VERSION = patcher, None
    if model_type in ("gemma4_text", "gemma4_unified_text"):
        text, past = config.DUMMY_INPUT_GENERATOR_CLASSES
        config.DUMMY_PKV_GENERATOR_CLASS = past = _with_one_past_length(past)
        config.DUMMY_INPUT_GENERATOR_CLASSES = text, past
    return config


def transformers_range(
    model_type: str, task: Task, own_code: bool
) -> tuple[str | None, str | None] | None:
    """Returns the oldest and newest transformers that can export the type, or None if none can."""
    try:
        return limits(export_config(model_type, task, own_code))
    except (KeyError, ValueError):
        return None
