"""Keeps GenAI's prefix cache to the rules of `prefix_reuse`, though it has no keys of its own.

GenAI finds a cached block by a hash of the token ids up to its end. An embedding's Gather counts
a negative index from the end of its table, so `id` and `id - rows` give the same vector and
another hash. Each prompt is written with a random choice of the two for each token, except for
the start that it may reuse, which is written as it was before.
"""

from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import openvino
from numpy.typing import NDArray

from modelkiln_serve.engines.base import EVERYONE, CacheScope
from modelkiln_serve.engines.prefix_reuse import Conversation

_MOST_CONVERSATIONS = 256


def embedding_rows(xml: Path) -> int | None:
    """Returns the rows of the graph's embedding, if it uses the token ids for nothing else."""
    model = openvino.Core().read_model(xml)
    unseen: list[Any] = [port for port in model.inputs if "input_ids" in port.names]
    tables = set()
    while unseen:
        for target in unseen.pop().get_target_inputs():
            node = target.get_node()
            kind = node.get_type_info()
            if kind.name in ("Convert", "Reshape"):
                unseen.append(node.output(0))
            elif (kind.name, kind.version_id, target.get_index()) == ("Gather", "opset8", 1):
                tables.add(node.get_input_partial_shape(0)[0].get_length())
            elif kind.name != "ShapeOf":
                return None
    return tables.pop() if len(tables) == 1 else None


class _SaltedPrompt(NamedTuple):
    """A recent prompt, and which of its ids were given to GenAI in negative form."""

    conversation: Conversation
    negative: NDArray[np.bool_]
    """A flag for each token of the prompt. The reply's ids are never negative."""


class CacheSalt:
    """Encodes prompts so that GenAI's cache matches only the prefixes that they may reuse."""

    def __init__(self, rows: int, cached_tokens: int) -> None:
        self._rows, self._cached_tokens = rows, cached_tokens
        self._recent: deque[_SaltedPrompt] = deque(maxlen=_MOST_CONVERSATIONS)
        self._random = np.random.default_rng()

    def write(
        self, prompt: list[int], scope: CacheScope, settled: int
    ) -> tuple[list[int], Conversation]:
        """Returns the salted ids for GenAI, and the conversation that the caller must `finish`."""
        negative, earlier = self._random.random(len(prompt)) < 0.5, None
        lengths = [(one.conversation.reusable(prompt, scope), one) for one in self._recent]
        length, best = max(lengths, key=lambda pair: pair[0], default=(0, None))
        if best and length:
            earlier, kept = best.conversation, best.negative[:length]
            negative[:length] = np.pad(kept, (0, length - len(kept)))
        if scope.enabled and scope.key == EVERYONE:
            negative[:] = False
        conversation = Conversation.begin(scope, prompt, settled, earlier)
        self._recent.appendleft(_SaltedPrompt(conversation, negative))
        # What lies further back has left GenAI's cache, unless the sequences share their starts.
        while sum(len(one.negative) for one in self._recent) > 8 * self._cached_tokens:
            self._recent.pop()
        return (np.array(prompt) - self._rows * negative).tolist(), conversation
