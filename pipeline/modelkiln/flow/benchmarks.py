"""Refuses at the start of an export the `gates.benchmarks` that could not run or be judged."""

from modelkiln.common.wording import truncated_list
from modelkiln.gates.benchmarks import require_logprobs
from modelkiln.recipe.model import Target
from modelkiln.source.reference import ModelInfo
from modelkiln.stages.run import Run
from modelkiln.tasks.benchmarks import Benchmarks, collect_requests
from modelkiln_serve.common.errors import InputError
from modelkiln_serve.engines.memory import DEFAULT_CONTEXT


def benchmarks_of(target: Target) -> Benchmarks | None:
    gates = target.gates
    if not gates.benchmarks or "tasks" in gates.skip:
        return None
    return Benchmarks(gates.benchmarks, gates.benchmark_items, gates.seed)


def planned_context(target: Target, info: ModelInfo) -> int:
    return min(target.serve.context or DEFAULT_CONTEXT, info.shape.max_context)


def check_benchmarks(target: Target, info: ModelInfo, run: Run) -> None:
    """Refuses benchmarks that do not suit this model, its engine or its context."""
    if "benchmark_items" in target.gates.model_fields_set and not target.gates.benchmarks:
        raise InputError("gates.benchmark_items needs gates.benchmarks, the tasks to run")
    if not (benchmarks := benchmarks_of(target)):
        return
    if not info.is_decoder:
        raise InputError(f"gates.benchmarks is for models that generate text, not for {info.task}")
    requests = collect_requests(benchmarks, run)
    refuse_unjudged(requests.unjudged)
    state = info.shape.caches.state_kind
    require_logprobs(requests, target.format, target.device, info.task, state)
    requests.require_context(planned_context(target, info))


def refuse_unjudged(tasks: list[str]) -> None:
    if tasks:
        raise InputError(
            f"gates.benchmarks cannot judge {truncated_list(tasks)}, since no metric of it passes "
            "or fails an item; take it out, and measure it with modelkiln eval --tasks"
        )
