"""Expands `quant: ladder` into a target for each of the sizes that suit the model."""

from collections import defaultdict

from modelkiln.formats import BACKENDS
from modelkiln.recipe.ladder import rungs_of
from modelkiln.recipe.model import Target
from modelkiln.source.reference import ModelInfo


def distinct_rungs(ladder: Target, info: ModelInfo) -> tuple[list[Target], list[str]]:
    """Returns the rungs that differ for this model, and a sentence on each of the others.

    Where rows are too short for a type's blocks, its file falls back to the types of another rung.
    The label with more bits is then the true one.
    """
    backend, notes = BACKENDS[ladder.format], []
    by_size: defaultdict[int, list[Target]] = defaultdict(list)
    for rung in rungs_of(ladder, info.is_decoder):
        if any(width % (rung.group_size or 1) for width in info.row_widths):
            reason = f"groups of {rung.group_size} do not divide this model's rows"
            notes.append(f"The ladder has no {rung.variant_name}, since {reason}.")
        else:
            by_size[backend.estimate_bytes(backend.resolve_defaults(rung, info), info)].append(rung)
    rungs = []
    for same in by_size.values():
        rungs.append(kept := max(same, key=lambda rung: backend.quants[rung.quant]))
        notes += [
            f"The ladder has no {rung.variant_name}, since this model's rows would give it the "
            f"types of {kept.variant_name}."
            for rung in same
            if rung is not kept
        ]
    rungs[0].default = ladder.default
    return rungs, notes
