"""Chooses the best of several variants, and says why each of the others is worse."""

from collections.abc import Callable, Sequence

from modelkiln.repository.figures import recovery_with_interval
from modelkiln.repository.variants import Variant

Rule = Callable[[Variant, Variant], str | None]
"""Says why the first variant is worse than the second, if it is. No rule may go in a circle."""


def _loses_tasks(one: Variant, other: Variant) -> str | None:
    """Compares the task recovery, which is so noisy that only separate intervals count."""
    ours, theirs = one.recovery_interval, other.recovery_interval
    if one.recovery is None or other.recovery is None or not ours or not theirs:
        return None
    if max(ours) >= min(theirs):
        return None
    return (
        f"its task recovery is {recovery_with_interval(one.recovery, ours)}, clearly under "
        f"{other.label}'s {recovery_with_interval(other.recovery, theirs)}"
    )


def _is_further(one: Variant, other: Variant) -> str | None:
    """Compares the distance from the source, where both were measured alike."""
    if one.kl is not None and other.kl is not None and one.has_same_text(other):
        said = f"KL {one.kl:.3g} against {other.kl:.3g}" * (one.kl > other.kl)
    elif one.rank_agreement is not None and other.rank_agreement is not None:
        said = f"rank agreement {one.rank_agreement:.1%} against {other.rank_agreement:.1%}"
        said *= one.rank_agreement < other.rank_agreement
    elif one.cosine is not None and other.cosine is not None:
        said = f"cosine {one.cosine:.4f} against {other.cosine:.4f}" * (one.cosine < other.cosine)
    else:
        said = ""
    return f"it is further from the source than {other.label} ({said})" if said else None


def _is_smaller(one: Variant, other: Variant) -> str | None:
    """Compares the size, as the only guide where the measurements cannot decide."""
    if (one.bytes or 0) >= (other.bytes or 0):
        return None
    if one.kl is not None and other.kl is not None and not one.has_same_text(other):
        why = "their KLs were scored on different texts"
    else:
        why = "no measurement tells them apart"
    return f"{other.label} has more bits, and {why}"


_RULES: list[Rule] = [_loses_tasks, _is_further, _is_smaller]


def outdated(variants: Sequence[Variant]) -> dict[str, str]:
    """Says, by label, which come from another source than the first, which must be the newest.

    Closeness to an earlier training is no merit.
    """
    return {
        one.label: f"it was made from an earlier source than {variants[0].label}; export it again"
        for one in variants
        if len({one.source_identity, variants[0].source_identity} - {None}) > 1
    }


def best_variant(variants: Sequence[Variant]) -> tuple[Variant, dict[str, str]]:
    """Returns the best variant, and by label why each other one is worse.

    Each rule in turn removes those that lose to another by it.
    """
    left, reasons = list(variants), {}
    for rule in _RULES:
        unbeaten = [one for one in left if not any(rule(one, other) for other in left)]
        for one in left:
            if reason := next(filter(None, (rule(one, other) for other in unbeaten + left)), None):
                reasons[one.label] = reason
        left = unbeaten
    best, *equals = left
    return best, reasons | {one.label: f"it is no better than {best.label}" for one in equals}
