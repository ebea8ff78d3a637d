"""Decides how much of another request's cached prefix a request may reuse.

Reuse shows in `cached_tokens` and in the time of the first token. If any common start counted,
a client could find another's prompt one token at a time. So without a key, a request gets only
whole prompts and whole replies: it learns nothing that it did not already know in full.
"""

from dataclasses import dataclass

from modelkiln_serve.engines.base import CacheScope, Tokenizer

# The most tokens of a generation prompt, which opens the assistant's turn.
_OPENING_TOKENS = 16


def shared_length(first: list[int], second: list[int]) -> int:
    """Returns the length of the common prefix. Bisection lets slices compare at C speed."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


def settled_length(prompt: list[int], tokenizer: Tokenizer) -> int:
    """Returns the length of a prompt up to the end of its last message.

    The tokens after that open the reply, and can differ once the reply is history.
    """
    tail = range(len(prompt) - 1, max(0, len(prompt) - _OPENING_TOKENS), -1)
    # An image's tokens are negative.
    marks = [i for i in tail if prompt[i] >= 0 and tokenizer.is_special(prompt[i])]
    ends = [index for index in marks if prompt[index] in tokenizer.stop_ids] or marks
    return ends[0] if ends else len(prompt)


@dataclass
class Conversation:
    """A sequence that the cache may hold."""

    scope: CacheScope
    tokens: list[int]
    ends: set[int]
    """The offset at which each whole prompt and reply in it ends."""
    settled: int
    """The length of its last prompt that a next turn would repeat."""

    @classmethod
    def begin(
        cls, scope: CacheScope, prompt: list[int], settled: int, earlier: "Conversation | None"
    ) -> "Conversation":
        """Starts the record of a new prompt. `earlier` is the one whose prefix it reuses."""
        known = earlier.reusable(prompt, scope) if earlier else 0
        ends = {end for end in earlier.ends if end <= known} if earlier else set()
        return cls(scope, list(prompt), ends | {settled, len(prompt)}, settled)

    def finish(self, reply: list[int]) -> None:
        """Appends the tokens of the reply that the model has read, and so are cached."""
        self.tokens += reply
        self.ends.add(len(self.tokens))

    def reusable(self, prompt: list[int], scope: CacheScope) -> int:
        """Returns how many of a prompt's first tokens may be reused from this conversation."""
        own = self.scope
        if scope.request is not None and scope.request == own.request:
            return shared_length(self.tokens, prompt)
        if not (own.enabled and scope.enabled and own.key == scope.key):
            return 0
        shared = shared_length(self.tokens, prompt)
        if scope.key is not None:
            return shared
        return max((end for end in self.ends if end <= shared), default=0)
