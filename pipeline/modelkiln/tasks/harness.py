"""Runs lm-evaluation-harness, as jobs. It loads the tasks, builds the prompts and scores."""

import difflib
import math
import random
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval.api.model import LM
from lm_eval.evaluator import evaluate
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager

from modelkiln.common.wording import truncated_list
from modelkiln.recipe.loading import is_task_file
from modelkiln.tasks.benchmarks import Benchmarks, Request, Requests, Response, TaskScores
from modelkiln.tasks.items import ABILITIES
from modelkiln_serve.common.errors import InputError, MachineError

_PLACEHOLDERS: dict[str, Response] = {
    "loglikelihood": (-1.0, False),
    "loglikelihood_rolling": -1.0,
    "generate_until": "no",
}


class _Model(LM):  # type: ignore[misc]
    """Adapts a function from a request to its response to the harness's `LM` interface."""

    def __init__(self, respond: Callable[[Request], Response]) -> None:
        super().__init__()
        self._respond = respond

    def loglikelihood(self, requests: list[Any]) -> list[Response]:
        return [self._respond(Request("loglikelihood", *each.args)) for each in requests]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[Response]:
        return [self._respond(Request("loglikelihood_rolling", *each.args)) for each in requests]

    def generate_until(self, requests: list[Any]) -> list[Response]:
        return [self._respond(_generation(*each.args)) for each in requests]


def _generation(prompt: str, settings: dict[str, Any]) -> Request:
    """Makes a greedy request. Sampling is dropped, since random draws would look like flips."""
    settings = normalize_gen_kwargs(settings)
    until = tuple(filter(None, settings["until"]))
    return Request("generate_until", prompt, until=until, max_tokens=settings["max_gen_toks"])


def _local_tasks(path: Path) -> tuple[Any, list[str]]:
    """Returns a manager that knows a task file or folder, and the names to run of it."""
    if not path.exists():
        raise InputError(f"there is no task file or folder {path}")
    folder = path if path.is_dir() else path.parent
    manager = TaskManager(include_path=folder, include_defaults=False)
    if path.is_dir():
        names = manager.all_subtasks
    else:
        names = [name for name, each in manager.task_index.items() if each.yaml_path == path]
    if not names:
        raise InputError(f"{path} holds no task of lm-evaluation-harness, as a valid .yaml file")
    # A group may name the harness's own tasks, which take seconds to list.
    has_group = not set(names).isdisjoint(manager.all_groups)
    return TaskManager(include_path=folder) if has_group else manager, names


def _find(names: list[str]) -> dict[str, Any]:
    """Returns, for each task, group or tag to run, the manager that can load it."""
    found: dict[str, Any] = {}
    shipped = None
    for name in names:
        if is_task_file(name, Path.cwd()):
            manager, held = _local_tasks(Path(name).expanduser().absolute())
        else:
            manager, held = (shipped := shipped or TaskManager()), [name]
            if name not in shipped.all_tasks:
                close = difflib.get_close_matches(name, [*ABILITIES, *shipped.all_tasks], 1)
                guess = f"did you mean {close[0]}? " if close else ""
                raise InputError(f"no task is named {name}; {guess}`lm_eval ls tasks` lists them")
        if twice := sorted(found.keys() & held):
            raise InputError(f"the task {truncated_list(twice)} is given twice; keep one")
        found |= dict.fromkeys(held, manager)
    return found


def _load(manager: Any, name: str) -> dict[str, Any]:
    try:
        loaded = dict(manager.load(name))
    except ConnectionError as error:
        raise MachineError(f"cannot download the data of the task {name}: {error}") from error
    except Exception as error:
        raise InputError(f"cannot load the task {name}: {type(error).__name__}: {error}") from error
    for task in loaded["tasks"].values():
        if getattr(task, "UNSAFE_CODE", False):
            raise InputError(f"the task {name} runs code that the model writes; choose another")
        if getattr(task, "MULTIMODAL", False):
            raise InputError(f"the task {name} needs images or sound; choose one of text")
    return loaded


def _run(benchmarks: Benchmarks, model: _Model) -> Iterator[TaskScores]:
    for name, manager in _find(list(benchmarks.names)).items():
        # Tasks shuffle their choices with the global generators.
        random.seed(benchmarks.seed)
        np.random.seed(benchmarks.seed)
        tasks = (loaded := _load(manager, name))["tasks"]
        for task in tasks.values():
            task.set_fewshot_seed(benchmarks.seed)
        limit = benchmarks.limit and math.ceil(benchmarks.limit / len(tasks))
        results = evaluate(lm=model, task_dict=loaded, limit=limit, bootstrap_iters=0)
        yield from (_scores(name, task, results) for task in tasks)


def _scores(benchmark: str, task: str, results: dict[str, Any]) -> TaskScores:
    samples, is_higher_better = results["samples"][task], results["higher_is_better"][task]
    metrics = {
        name: float(value)
        for name, value in results["results"][task].items()
        if "," in name and isinstance(value, Real) and math.isfinite(value)
    }
    lower = [name for name in metrics if is_higher_better.get(name.partition(",")[0]) is False]
    passes = {}
    for name in (name for name in metrics if name not in lower):
        metric, _, filter = name.partition(",")
        values = [sample.get(metric) for sample in samples if sample["filter"] == filter]
        if all(isinstance(value, Real | np.bool_) and value in (0, 1) for value in values):
            passes[name] = list(map(bool, values))
    items = [sample for sample in samples if sample["filter"] == samples[0]["filter"]]
    return TaskScores(
        task=task,
        benchmark=benchmark,
        metrics=metrics,
        passes=passes,
        prompts=[item["arguments"][0][0].strip().rpartition("\n\n")[2] for item in items],
        replies=list(map(_reply, items)),
    )


def _reply(sample: dict[str, Any]) -> str:
    """Returns the text that the model generated, or the choice that it finds likeliest."""
    responses = [repeats[0] for repeats in sample["resps"]]
    if isinstance(responses[0], str):
        return responses[0]
    if not isinstance(responses[0], tuple):
        return ""
    if len(responses) == 1:
        return sample["arguments"][0][1] if responses[0][1] else "(other text)"
    return str(sample["arguments"][responses.index(max(responses))][1])


def collect(benchmarks: Benchmarks) -> Requests:
    """Lists the distinct requests, by running the tasks with a model that only notes them."""
    noted: dict[Request, Response] = {}
    model = _Model(lambda request: noted.setdefault(request, _PLACEHOLDERS[request.kind]))
    unjudged = [each.task for each in _run(benchmarks, model) if not each.passes]
    return Requests(requests=list(noted), unjudged=unjudged)


def score(benchmarks: Benchmarks, responses: Mapping[Request, Response]) -> list[TaskScores]:
    """Runs the tasks again, with a model that gives these responses."""

    def respond(request: Request) -> Response:
        if request not in responses:
            raise InputError(
                "a benchmark has other prompts each time that it is loaded, so two models cannot "
                "be compared on it"
            )
        return responses[request]

    return list(_run(benchmarks, _Model(respond)))
