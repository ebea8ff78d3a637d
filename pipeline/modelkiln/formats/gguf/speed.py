"""Estimates a batched step's time by tensor type, since only some types have fast kernels."""

import math
from pathlib import Path

from modelkiln_serve.model.gguf_header import GgufHeader, read_gguf

STEP_TIMES = {
    **{"Q4_K": 0.92, "Q2_K": 0.94, "IQ4_NL": 1.0, "IQ4_XS": 1.11, "Q5_K": 1.24},
    **{"Q8_0": 1.3, "Q5_0": 1.33, "Q3_K": 1.46, "Q6_K": 1.64, "Q5_1": 2.5},
    **{"IQ3_XXS": 1.54, "IQ3_S": 1.54, "IQ2_XXS": 1.56, "IQ2_XS": 1.67, "IQ2_S": 1.67},
}
"""Each type's time relative to Q4_0 on x86, from `python -m benchmarks.accuracy.step_times`.

It is a fixed table because timing each machine would change the output from run to run.
"""


def weights_per_token(header: GgufHeader) -> dict[str, float]:
    """Returns, for each tensor, how many of its weights one token is multiplied with."""
    has_head = any(tensor.name == "output.weight" for tensor in header.tensors)
    experts = header.setting("expert_used_count", 1) / (header.setting("expert_count") or 1)

    def share(name: str) -> float:
        if "_embd" in name:
            return name == "token_embd.weight" and not has_head
        return float(experts) if "_exps" in name else 1

    return {tensor.name: share(tensor.name) * math.prod(tensor.shape) for tensor in header.tensors}


def relative_step_time(path: Path) -> float | None:
    """Estimates the step time of a file's quantized matrices, relative to the same in Q4_0."""
    weights = weights_per_token(header := read_gguf(path))
    timed = [(weights[t.name], STEP_TIMES[t.type]) for t in header.tensors if t.type in STEP_TIMES]
    total = sum(count for count, _ in timed)
    return sum(count * time for count, time in timed) / total if total else None
