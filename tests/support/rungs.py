"""Made-up gate results, for tests of the table of variants and of choosing among them."""

from modelkiln_serve.model.manifest import GateResult


def measured(kl, recovery, *, text="built-in", **more_of_tasks):
    """Gives the results of a proven variant. Its recovery is known to within 5 points."""
    scores = {"items": 120, "score": 0.75 * (recovery or 0), "source_score": 0.75}
    flip = {"task": "arithmetic", "prompt": "What is 6 x 7?", "lost": True}
    figures = {
        "fit": {
            **{"context": 512, "parallel": 4, "one_request_bytes": 3 * 10**8},
            **{"total_bytes": 6 * 10**8, "kv_cache_bytes": 4 * 10**8, "budget_bytes": 10**9},
            "memory_by_context": [[256, 4e8], [512, 6e8]],
        },
        "quality": {"kl": kl, "kl_p99": kl and 10 * kl, "top1": 0.9, "text_digest": text},
        "smoke": {"tokens_per_second": 41.5, "speed_device": "CPU", "threads": 2},
        "tasks": {
            **scores,
            "recovery": recovery,
            "recovery_interval": recovery and [recovery - 0.05, recovery + 0.05],
            "by_task": {"tools": scores | {"recovery": recovery}},
            "left_out": ["languages"],
            "flipped": [flip | {"reply": "It is 48.", "source_reply": "It is 42."}],
            **more_of_tasks,
        },
        "cases": {"passed": 5, "total": 6, "source_passed": 6},
    }
    return [
        GateResult(gate=gate, status="passed", message="fine", device="CPU", figures=values)
        for gate, values in figures.items()
    ]
