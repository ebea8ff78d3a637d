"""Compares the tensor count, names and shapes of an artifact with its source's."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping

from modelkiln.common.findings import Findings
from modelkiln.common.wording import grouped, truncated_list
from modelkiln.source.reference import ModelInfo, Shapes
from modelkiln.source.tensor_names import is_vision_tensor

_LAYER = re.compile(r"\.(\d+)\.")
# A graph holds a few tables of its own, and folds a few vectors away.
_VISION_SLACK = 0.02


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def same_shape(source: tuple[int, ...], artifact: tuple[int, ...]) -> bool:
    """Tells whether two shapes match, ignoring axes of size one and transposition.

    Converters add such axes, and transpose the matrices that GPT-2's family stores transposed.
    """
    return _squeezed(artifact) in (_squeezed(source), _squeezed(source)[::-1])


def _by_layer(tensors: Shapes) -> dict[str | None, Shapes]:
    layers: dict[str | None, Shapes] = defaultdict(dict)
    for name, shape in tensors.items():
        layers[match[1] if (match := _LAYER.search(name)) else None][name] = shape
    return layers


def _weights(tensors: Shapes) -> int:
    return sum(map(math.prod, tensors.values()))


def _adds_up(wanted: Shapes, found: Shapes, renamed: Mapping[str, str]) -> bool:
    """Tells whether `found` holds as many weights as `wanted`.

    Up to half of the vectors' weights may be missing if the format has no name for any of them,
    since a converter may then fold vectors into one another.
    """
    vectors = {name: shape for name, shape in wanted.items() if len(_squeezed(shape)) < 2}
    foldable = 0 if any(map(renamed.get, vectors)) else _weights(vectors) // 2
    return 0 <= _weights(wanted) - _weights(found) <= foldable


def reconcile(
    source: Shapes, artifact: Shapes, renamed: Mapping[str, str], findings: Findings
) -> None:
    """Adds a finding for tensors that the artifact lacks, has in surplus, or has in a wrong shape.

    `renamed` maps source names to artifact names, where the format has a rule. Tensors without a
    counterpart count as fused, split or stacked if, within their layer, they add up to the same
    number of weights on both sides.
    """
    pairs = {name: renamed[name] for name in source if renamed.get(name) in artifact}
    reshaped = {n: p for n, p in pairs.items() if not same_shape(source[n], artifact[p])}
    paired = {p for n, p in pairs.items() if n not in reshaped}
    wanted = _by_layer({n: s for n, s in source.items() if n not in pairs or n in reshaped})
    found = _by_layer({n: s for n, s in artifact.items() if n not in paired})
    missing, surplus, misshapen = [], [], []
    for layer in wanted.keys() | found.keys():
        # A tensor of the wrong shape can be part of a split one only if other unmatched tensors
        # exist.
        split = found[layer].keys() - reshaped.values() or wanted[layer].keys() - reshaped.keys()
        if split and _adds_up(wanted[layer], found[layer], renamed):
            continue
        misshapen += [name for name in wanted[layer] if name in reshaped]
        missing += [name for name in wanted[layer] if name not in reshaped]
        surplus += [name for name in found[layer] if name not in reshaped.values()]
    # Where the format has no rule for several stacks of layers, it numbers them consecutively. So
    # compare the totals across layers too.
    lost, extra = {n: source[n] for n in missing}, {n: artifact[n] for n in surplus}
    if renamed.keys().isdisjoint(missing) and _weights(lost) == _weights(extra):
        missing = surplus = []
    if missing:
        expected = {renamed[name] for name in missing if name in renamed} - set(missing)
        known_as = f" (as {grouped(expected)})" if expected else ""
        findings.fail(f"the artifact lacks the source's {grouped(missing)}{known_as}")
    if surplus:
        findings.fail(f"nothing in the source accounts for the artifact's {grouped(surplus)}")
    if misshapen:
        shapes = [
            f"{reshaped[n]} has shape {list(artifact[reshaped[n]])}, not {list(source[n])}"
            for n in sorted(misshapen)
        ]
        findings.fail(truncated_list(shapes, separator="; "))


def check_vision_weights(info: ModelInfo, found: int, findings: Findings) -> None:
    """Compares the number of weights in the vision tower and projector with the source's.

    Converters rename and regroup those tensors too much to match them by name.
    """
    tower = {name: shape for name, shape in info.loaded_tensors.items() if is_vision_tensor(name)}
    layers = _by_layer(tower)
    # Some models read their features before the tower's last layer, which is then dropped.
    last = layers[max(filter(None, layers), key=int, default=None)]
    unused = {
        n: s for n, s in tower.items() if n in last or re.search(r"post_layernorm|\.head\.", n)
    }
    most, least = _weights(tower), _weights(tower) - _weights(unused)
    if not least * (1 - _VISION_SLACK) <= found <= most * (1 + _VISION_SLACK):
        findings.fail(
            f"the vision tower and projector have {found:,} weights, and the source's {most:,}"
        )
