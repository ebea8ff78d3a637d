"""Tracks slots: llama.cpp's sequence ids, and the tokens that the KV cache holds for each.

All slots share one pool of cells. No slot outgrows the context and the pool has that much for
each running request, so it cannot run out. A released slot keeps its tokens until it is taken
again, or until a running request needs its cells.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import llama_cpp

from modelkiln_serve.engines.base import CacheScope
from modelkiln_serve.engines.llamacpp.checkpoints import Checkpoint, restore, save
from modelkiln_serve.engines.prefix_reuse import Conversation, shared_length
from modelkiln_serve.model.settings import MAX_PARALLEL

# A prompt's end can differ once it is history, as when a template drops `<think>`.
_UNSETTLED_TOKENS = 8
_SPARE_SLOTS = 8
# An idle slot gives up its cells so many at a time, and this many are no great loss.
_FEW_TOKENS = 128


@dataclass(eq=False)
class Slot:
    id: int
    tokens: list[int] = field(default_factory=list)
    position: int = 0
    """Of the next token. An image can take fewer positions than tokens."""
    checkpoint: Checkpoint | None = None
    checkpoint_due: int | None = None
    """The length at which the next one is taken."""
    conversation: Conversation | None = None
    """Whose its tokens are. Without one, nobody reuses them."""

    def reusable(self, prompt: list[int], scope: CacheScope) -> int:
        allowed = self.conversation.reusable(prompt, scope) if self.conversation else 0
        # The last token is always computed, for its logits.
        return allowed and shared_length(self.tokens, prompt[: min(allowed, len(prompt) - 1)])


def _has_state(model: Any) -> bool:
    return bool(llama_cpp.llama_model_is_recurrent(model) or llama_cpp.llama_model_is_hybrid(model))


def slot_count(model: Any, parallel: int) -> int:
    """Counts the slots, with some for idle conversations unless each needs a state or a window."""
    is_plain = not (_has_state(model) or llama_cpp.llama_model_n_swa(model))
    return min(MAX_PARALLEL, parallel + _SPARE_SLOTS * is_plain)


class Slots:
    def __init__(self, model: Any, context: Any) -> None:
        self._context, self._memory = context, llama_cpp.llama_get_memory(context)
        self._window: int = llama_cpp.llama_model_n_swa(model)
        self._has_state, self._cells = _has_state(model), llama_cpp.llama_n_ctx(context)
        self.shares_cells = not (self._has_state or self._window)
        self._all = [Slot(index) for index in range(llama_cpp.llama_n_seq_max(context))]
        self.free = list(self._all)
        """Longest unused first."""

    def take(self, prompt: list[int], scope: CacheScope) -> Slot:
        """Takes the free slot whose tokens are the smallest loss."""
        shared = {slot: slot.reusable(prompt, scope) for slot in self.free}
        continued = (slot for slot in self.free if self._is_continued(slot, shared[slot]))
        # Short side requests then replace one another, and leave a long conversation alone.
        cheapest = min(self.free[: len(self.free) // 2 + 1], key=lambda slot: len(slot.tokens))
        slot = max(continued, key=shared.__getitem__, default=cheapest)
        self.free.remove(slot)
        return slot

    def give_back(self, slot: Slot) -> None:
        self.free.append(slot)

    def make_room(self, tokens: int) -> None:
        """Shortens the longest unused slots until the pool has cells for so many more tokens."""
        # A shared cell counts for each of its slots, which errs on the safe side.
        excess = sum(len(slot.tokens) for slot in self._all) + tokens - self._cells
        for slot in self.free:
            if excess <= 0:
                break
            # Where conversations take turns, the longest unused is the next, so it keeps its start.
            held, wanted = len(slot.tokens), max(excess, _FEW_TOKENS)
            # An image's tokens are negative, and cannot be parted.
            if self.shares_cells and wanted < held and min(slot.tokens) >= 0:
                self.roll_back(slot, wanted)
            else:
                self.empty(slot)
            excess -= held - len(slot.tokens)

    def roll_back(self, slot: Slot, count: int) -> bool:
        """Forgets a slot's last tokens. Returns False if the cache cannot."""
        if count == 0:
            return True
        del slot.tokens[-count:]
        slot.position -= count
        return bool(llama_cpp.llama_memory_seq_rm(self._memory, slot.id, slot.position, -1))

    def clear(self) -> None:
        """Starts again, when no slot is taken. Even where its cells lie changes a sum's order."""
        llama_cpp.llama_memory_clear(self._memory, False)
        self._all = [Slot(slot.id) for slot in self._all]
        self.free = list(self._all)

    def empty(self, slot: Slot) -> None:
        llama_cpp.llama_memory_seq_rm(self._memory, slot.id, 0, -1)
        slot.tokens, slot.position = [], 0
        slot.checkpoint = slot.checkpoint_due = slot.conversation = None

    def reuse_prefix(
        self, slot: Slot, prompt: list[int], scope: CacheScope, position: Callable[[int], int]
    ) -> Conversation | None:
        """Leaves in `slot` the longest start of `prompt` that it may reuse, and says whose."""
        if self._has_state:
            self._reuse_state(slot, prompt, slot.reusable(prompt, scope), position)
            return slot.conversation
        source, length = self._longest_prefix(slot, prompt, scope)
        slot.position = position(length)
        if source is slot:
            llama_cpp.llama_memory_seq_rm(self._memory, slot.id, slot.position, -1)
        else:
            llama_cpp.llama_memory_seq_rm(self._memory, slot.id, 0, -1)
            # In one pool this shares the cells and copies nothing.
            llama_cpp.llama_memory_seq_cp(self._memory, source.id, slot.id, 0, slot.position)
            # An edited history probably replaces its earlier form, so that makes room first.
            if source in self.free and 2 * length > len(source.tokens):
                self.free.remove(source)
                self.free.insert(0, source)
        slot.tokens = prompt[:length]
        return source.conversation

    def room_before_checkpoint(self, slot: Slot, room: int) -> int:
        """Returns how many of `room` tokens the slot may read now. Takes any due checkpoint."""
        if slot.checkpoint_due == len(slot.tokens):
            slot.checkpoint = save(self._context, slot.id, len(slot.tokens))
            slot.checkpoint_due = None
        if slot.checkpoint_due is None:
            return room
        return min(room, slot.checkpoint_due - len(slot.tokens))

    def _reuse_state(
        self, slot: Slot, prompt: list[int], length: int, position: Callable[[int], int]
    ) -> None:
        """Reuses a recurrent state or its checkpoint, since a state cannot be cut back."""
        checkpoint = slot.checkpoint
        if length < len(slot.tokens):
            fits = checkpoint and checkpoint.length <= length
            if checkpoint and fits and restore(self._context, slot.id, checkpoint):
                length = checkpoint.length
            else:
                length, slot.checkpoint = 0, None
        slot.tokens, slot.position = prompt[:length], position(length)
        llama_cpp.llama_memory_seq_rm(self._memory, slot.id, slot.position, -1)
        due = max(0, len(prompt) - _UNSETTLED_TOKENS)
        # An image's tokens are negative, and are read all at once.
        while due < len(prompt) - 1 and prompt[due] < 0:
            due += 1
        slot.checkpoint_due = due if due > length else None

    def _is_continued(self, slot: Slot, shared: int) -> bool:
        """Tells whether a prompt that shares so many tokens is the slot's next turn."""
        if self._has_state:
            return 0 < (slot.checkpoint.length if slot.checkpoint else len(slot.tokens)) <= shared
        if 2 * shared <= len(slot.tokens):
            return False
        # Another conversation with the same tools can share their cells, and leave the history.
        history = slot.conversation.settled if slot.conversation else 0
        return not self.shares_cells or min(history, len(slot.tokens)) - shared <= _FEW_TOKENS

    def _longest_prefix(self, slot: Slot, prompt: list[int], scope: CacheScope) -> tuple[Slot, int]:
        if self._window:
            # A shared cell could never slide out, and the window must still hold the prefix's end.
            length = slot.reusable(prompt, scope)
            oldest = llama_cpp.llama_memory_seq_pos_min(self._memory, slot.id)
            return slot, length if 0 <= oldest <= max(0, length - self._window) else 0
        lengths = {other: other.reusable(prompt, scope) for other in [slot, *self._all]}
        return max(lengths.items(), key=lambda item: item[1])
