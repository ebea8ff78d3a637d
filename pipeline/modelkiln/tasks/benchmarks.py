"""Collects the requests of benchmarks, which are lm-evaluation-harness's tasks, and scores them.

1. `collect_requests` has the harness list what it would ask.
2. `respond`, in responding.py, puts that to the source or to a server.
3. `score_responses` has the harness score what came back.

So the harness never holds a model, and the source's responses are cached by the requests alone.
"""

import hashlib
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Literal, NamedTuple

from pydantic import BaseModel, TypeAdapter

from modelkiln.stages.children import blaming_input
from modelkiln.stages.run import Run
from modelkiln.tasks import jobs
from modelkiln_serve.common.errors import InputError, MachineError

_HARNESS = "lm-evaluation-harness"


class Benchmarks(NamedTuple):
    """The harness's tasks to run, with the number of items and the seed."""

    names: Sequence[str]
    """Names of tasks, groups and tags, and paths of task files and folders."""
    limit: int | None
    """How many items each takes, from its start. A group shares them out among its tasks."""
    seed: int


class Request(NamedTuple):
    """A call of one of the three methods that the harness knows a model by."""

    kind: Literal["loglikelihood", "loglikelihood_rolling", "generate_until"]
    prompt: str
    continuation: str = ""
    until: tuple[str, ...] = ()
    max_tokens: int = 0


Response = tuple[float, bool] | float | str
"""The response to each kind of request: (logprob, is greedy), a logprob, or generated text."""


class TaskScores(BaseModel):
    """A model's scores on one task."""

    task: str
    benchmark: str
    """The task, group or tag that was asked for."""
    metrics: dict[str, float]
    """The metrics by the harness's names for them, such as `acc,none`."""
    passes: dict[str, list[bool]]
    """For each metric that gives every item 0 or 1, which items got 1."""
    prompts: list[str] = []
    replies: list[str] = []


class Requests(BaseModel):
    requests: list[Request]
    unjudged: list[str]
    """The tasks with no metric that passes or fails an item, such as a perplexity."""

    @property
    def digest(self) -> str:
        return hashlib.sha256(TypeAdapter(list[Request]).dump_json(self.requests)).hexdigest()

    @property
    def generates(self) -> bool:
        return any(request.kind == "generate_until" for request in self.requests)

    @property
    def needs_logprobs(self) -> bool:
        return any(request.kind != "generate_until" for request in self.requests)

    def require_context(self, context: int) -> None:
        if (most := max(request.max_tokens for request in self.requests)) >= context:
            raise InputError(
                f"a benchmark generates up to {most} tokens, and the context is {context}; raise "
                "serve.context, or choose another benchmark"
            )


class Framing(BaseModel):
    """The settings that source and artifact must share, so that both get the same tokens."""

    context: int
    """The context in tokens. A longer prompt loses its start."""
    start_token: str
    """What comes before a text that has no prompt: the source's BOS, or else its EOS."""


class Responses(BaseModel):
    framing: Framing
    responses: list[Response]
    tokens: int
    """The context that the longest request took."""


class SourceBenchmarks(BaseModel):
    """The source's scores on the benchmarks, which an artifact is compared with."""

    limit: int | None
    seed: int
    requests_digest: str
    written_by: Literal["source", "conversion"]
    framing: Framing
    tokens: int
    scores: list[TaskScores]

    def without_texts(self) -> "SourceBenchmarks":
        """Returns a copy without prompts and replies, since an artifact must not publish those."""
        scores = [each.model_copy(update={"prompts": [], "replies": []}) for each in self.scores]
        return self.model_copy(update={"scores": scores})


def has_harness() -> bool:
    return find_spec("lm_eval") is not None


def require_harness(what: str) -> None:
    if not has_harness():
        raise MachineError(
            f'{what} needs {_HARNESS}, which is not installed; run `pip install ".[eval]"` in '
            "modelkiln's folder"
        )


def collect_requests(benchmarks: Benchmarks, run: Run) -> Requests:
    """Loads the tasks and their data, once in a run. Refuses any that the harness cannot run."""
    require_harness(f"the benchmark {benchmarks.names[0]}")
    file = run.folder / f"requests-{hashlib.sha256(repr(benchmarks).encode()).hexdigest()[:16]}"
    if not file.exists():
        collect = run.job(jobs.harness.collect, _HARNESS, "Loading the benchmarks")
        with blaming_input(InputError):
            file.write_bytes(collect(benchmarks).model_dump_json().encode())
    return Requests.model_validate_json(file.read_bytes())


def score_responses(benchmarks: Benchmarks, responses: Responses, run: Run) -> list[TaskScores]:
    requests = collect_requests(benchmarks, run).requests
    with blaming_input(InputError):
        score = run.job(jobs.harness.score, _HARNESS)
        return score(benchmarks, dict(zip(requests, responses.responses, strict=True)))
