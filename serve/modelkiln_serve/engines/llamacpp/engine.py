"""Decodes many requests together, by continuous batching over `llama_decode`."""

import time
import weakref
from collections import abc
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import llama_cpp
import numpy as np

from modelkiln_serve.common.cores import usable_cores
from modelkiln_serve.common.errors import MachineError
from modelkiln_serve.engines.base import Engine, Failure, ImagePrompt, Sampling, Token
from modelkiln_serve.engines.llamacpp.drafting import MAX_DRAFT, Drafter
from modelkiln_serve.engines.llamacpp.forward import Chunk, ForwardPass
from modelkiln_serve.engines.llamacpp.loading import CACHE_TYPES, load_model, take_errors
from modelkiln_serve.engines.llamacpp.sampler import Floats, Sampler
from modelkiln_serve.engines.llamacpp.sequence import Sequence
from modelkiln_serve.engines.llamacpp.slots import Slots, slot_count
from modelkiln_serve.engines.llamacpp.step_costs import StepCosts
from modelkiln_serve.engines.llamacpp.threads import ThreadCount
from modelkiln_serve.engines.llamacpp.tiles import TiledPrompt, Tiles
from modelkiln_serve.engines.llamacpp.tokenizer import GgufTokenizer
from modelkiln_serve.engines.prefix_reuse import Conversation, settled_length
from modelkiln_serve.engines.scoring import Reached, prompt_readout, rows_readout
from modelkiln_serve.model.spec import ModelSpec

if TYPE_CHECKING:
    from modelkiln_serve.engines.llamacpp.grammar import Grammars
    from modelkiln_serve.engines.llamacpp.projector import Projector

# Tokens in one forward pass. It bounds how long a prefill holds up the running replies.
STEP_TOKENS = 512
# Fewer shared tokens cost less than the step that a prompt would wait for them.
_WORTH_WAITING = 12
# A pass has room for so many rows of logits beside one for each sequence: a draft's or a prompt's.
_EXTRA_ROWS = MAX_DRAFT + 1
_SCORED_SEQUENCE = -1


def create_context(model: Any, spec: ModelSpec, threads: int | None) -> Any:
    serving = spec.serving
    params = llama_cpp.llama_context_default_params()
    params.n_ctx = serving.context * serving.parallel
    params.n_seq_max = slot_count(model, serving.parallel)
    params.n_outputs_max = serving.parallel + _EXTRA_ROWS
    params.n_batch = params.n_ubatch = STEP_TOKENS
    params.n_threads = params.n_threads_batch = threads or usable_cores()
    # Separate pools could not share a prefix, and would split a batch at every idle slot.
    params.kv_unified = True
    # Sliding-window layers keep their window only.
    params.swa_full = False
    params.no_perf = True
    params.type_k = params.type_v = CACHE_TYPES[serving.kv_cache]
    context = llama_cpp.llama_init_from_model(model, params)
    if not context:
        # 8 bits need a head size that 32 divides.
        other = ", or set serve.kv_cache to f16" if serving.kv_cache == "q8" else ""
        raise MachineError(
            f"llama.cpp cannot make a context of {serving.context} tokens for {serving.parallel} "
            f"requests: {take_errors()}; lower serve.context or serve.parallel{other}"
        )
    return context


def _free_context(context: Any, _: GgufTokenizer) -> None:
    llama_cpp.llama_free(context)


class LlamaEngine(Engine):
    tokenizer: GgufTokenizer

    def __init__(self, spec: ModelSpec, threads: int | None) -> None:
        model = load_model(spec.path, spec.device, spec.serving)
        self.tokenizer = GgufTokenizer(model)
        self.stop_ids = self.tokenizer.stop_ids | set(spec.serving.stop_token_ids)
        weakref.finalize(self.tokenizer, llama_cpp.llama_model_free, model)
        self._context = create_context(model, spec, threads)
        # The model must outlive its context, so the finalizer holds the tokenizer.
        weakref.finalize(self, _free_context, self._context, self.tokenizer)
        self._capacity = spec.serving.context * spec.serving.parallel
        self._forward = ForwardPass(self._context, self.tokenizer.size)
        self._costs: StepCosts | None = None
        self._threads = ThreadCount(threads or usable_cores())
        self._repeatable = spec.repeatable
        self._parallel = 1 if spec.repeatable else spec.serving.parallel
        self._slots = Slots(model, self._context)
        self._sequences: dict[int, Sequence] = {}
        self._projector: Projector | None = None
        if spec.task == "vision":
            from modelkiln_serve.engines.llamacpp import projector

            self._projector = projector.Projector(spec, model, threads)

    @cached_property
    def _grammars(self) -> "Grammars":
        from modelkiln_serve.engines.llamacpp.grammar import Grammars

        return Grammars(self.tokenizer, self.stop_ids)

    def speculate(self) -> None:
        # Only the cache knows. A recurrent or compressed one cannot take a token back. A sliding
        # window can, since a pass overwrites only cells that its first token no longer sees.
        slot = self._slots.free[0]
        self._forward.run([Chunk(slot, [0, 0], [1])])
        if self._slots.roll_back(slot, 1):
            self._costs = StepCosts()
        self._slots.roll_back(slot, len(slot.tokens))

    def prepare(self, sampling: Sampling) -> Sampling:
        if sampling.json_schema is None:
            return sampling
        return replace(sampling, grammar=self._grammars.constraint(sampling.json_schema))

    def image_prompt_ids(self, prompt: ImagePrompt) -> list[int]:
        if self._projector is None:
            return super().image_prompt_ids(prompt)
        return self._projector.tokenize(prompt, self.tokenizer)

    def has_room(self) -> bool:
        return len(self._sequences) < self._parallel

    def start(self, sequence: int, prompt: list[int], sampling: Sampling, max_tokens: int) -> None:
        grammar = sampling.grammar or self.prepare(sampling).grammar
        constraint = grammar.copy() if grammar else None
        tiles = prompt.tiles if isinstance(prompt, TiledPrompt) else Tiles()
        words = [token for token in prompt if token >= 0] if tiles else prompt
        if not self._sequences:
            self._threads.resume()
        if self._repeatable:
            self._slots.clear()
        slot, sampler = self._slots.take(prompt, sampling.cache), Sampler(sampling, words)
        drafter = Drafter(prompt, sampling.prediction, self.stop_ids) if self._costs else None
        self._sequences[sequence] = started = Sequence(
            sequence,
            slot,
            prompt,
            prompt,
            max_tokens,
            sampler,
            constraint,
            sampling.logprobs,
            tiles,
            drafter,
            sampling.cache,
        )
        if sampling.scores_prompt:
            alternatives = sampling.logprobs or 0
            started.readout = prompt_readout(sequence, prompt, alternatives, started.prompt_scores)

    def step(self) -> list[Token | Failure]:
        self.drafted = 0
        if self._projector and (failure := self._read_tile(self._projector)):
            return [failure]
        if not (unread := self._schedule()):
            return []
        # A step with a prompt in it tells nothing of what drafts cost.
        reads_prompt = not all(one.decoding for one in unread)
        costs = None if reads_prompt else self._costs
        drafts = costs.drafts({one: one.guess() for one in unread}) if costs else {}
        self.drafted = sum(map(len, drafts.values()))
        chunks = [one.chunk(tokens, drafts.get(one, [])) for one, tokens in unread.items()]
        self._slots.make_room(sum(len(chunk.tokens) for chunk in chunks))
        threads = self._threads.now(reads_prompt)
        llama_cpp.llama_set_n_threads(self._context, threads, threads)
        started = time.perf_counter()
        logits = self._forward.run(chunks)
        if costs:
            costs.record(len(unread) + self.drafted, time.perf_counter() - started)
        events: list[Token | Failure] = []
        for sequence, rows in zip(unread, logits, strict=True):
            if rows := sequence.read_out(rows):
                events += (picked := sequence.pick(rows, drafts.get(sequence, [])))
                self._slots.roll_back(sequence.slot, len(rows) - len(picked))
        return events

    def release(self, sequence: int) -> None:
        ended = self._sequences.pop(sequence)
        if ended.decoding and (conversation := ended.slot.conversation):
            conversation.finish(ended.slot.tokens[len(ended.prompt) :])
        self._slots.give_back(ended.slot)

    def kv_usage(self) -> float:
        return sum(len(one.slot.tokens) for one in self._sequences.values()) / self._capacity

    def prompt_scores(self, sequence: int) -> list[Token]:
        return self._sequences[sequence].prompt_scores

    def cached_tokens(self, sequence: int) -> int | None:
        return self._sequences[sequence].cached_tokens

    def logits(
        self, tokens: list[int], places: abc.Sequence[int], reached: Reached = lambda _: None
    ) -> Floats:
        """Returns a prompt's logits at these places. No other request may be running."""
        rows: list[Floats] = []
        self.start(_SCORED_SEQUENCE, tokens, Sampling(temperature=0, seed=0), 1)
        readout = rows_readout(places, rows, reached)
        self._sequences[_SCORED_SEQUENCE].readout = readout
        while not self.step():
            pass
        self.release(_SCORED_SEQUENCE)
        return np.stack(rows)

    def _read_tile(self, projector: "Projector") -> Failure | None:
        """Reads one image tile. Its pass holds up every reply, so a step reads no more."""
        for sequence in self._sequences.values():
            slot = sequence.slot
            if sequence.cached_tokens is not None and (
                tile := sequence.tiles.get(len(slot.tokens))
            ):
                self._slots.make_room(tile.tokens)
                if reason := projector.read(tile, self._context, slot.id, slot.position):
                    return Failure(sequence.id, reason)
                slot.tokens += sequence.pending[: tile.tokens]
                slot.position += tile.positions
                sequence.pending = sequence.pending[tile.tokens :]
                break
        return None

    def _schedule(self) -> dict[Sequence, list[int]]:
        """Chooses the tokens of the next pass: decoding first, then chunked prefill by age."""
        chunks = {}
        room, spare_rows = self._forward.capacity, _EXTRA_ROWS
        for sequence in sorted(self._sequences.values(), key=lambda one: not one.decoding):
            if room == 0:
                break
            if sequence.cached_tokens is None:
                if sequence.readout:  # The cache keeps no logits.
                    self._slots.empty(sequence.slot)
                elif self._awaits_its_start(sequence):
                    continue
                else:
                    self._reuse_prefix(sequence)
                sequence.cached_tokens = len(sequence.slot.tokens)
                sequence.pending = sequence.pending[sequence.cached_tokens :]
            count = self._slots.room_before_checkpoint(sequence.slot, room)
            if sequence.tiles:
                count = sequence.tiles.text_ahead(len(sequence.slot.tokens), count)
            if len(places := sequence.wanted_places(count)) > spare_rows:
                count = places[spare_rows] - len(sequence.slot.tokens)
            if count == 0:
                continue
            spare_rows -= min(spare_rows, len(places))
            chunks[sequence], sequence.pending = sequence.pending[:count], sequence.pending[count:]
            room -= len(chunks[sequence])
        return chunks

    def _reuse_prefix(self, sequence: Sequence) -> None:
        slot, prompt, scope = sequence.slot, sequence.prompt, sequence.cache
        earlier = self._slots.reuse_prefix(slot, prompt, scope, sequence.tiles.position)
        settled = settled_length(prompt, self.tokenizer)
        slot.conversation = Conversation.begin(scope, prompt, settled, earlier)

    def _awaits_its_start(self, sequence: Sequence) -> bool:
        """Tells whether another prompt is being read whose start this one can then share."""
        prompt, scope = sequence.prompt, sequence.cache
        return self._slots.shares_cells and any(
            read.reusable(prompt, scope) >= len(other.slot.tokens) + _WORTH_WAITING
            for other in self._sequences.values()
            if other.cached_tokens is not None and not other.decoding
            if (read := other.slot.conversation)
        )
