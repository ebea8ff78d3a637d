"""Continuous batching over `llama_decode`."""

import ctypes
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import llama_cpp
import numpy as np

from modelkiln_serve.common.cores import usable_cores
from modelkiln_serve.common.errors import MachineError
from modelkiln_serve.engines.base import Engine, Failure, ImagePrompt, Sampling, Token
from modelkiln_serve.engines.llamacpp.loading import CACHE_TYPES, load_model, take_errors
from modelkiln_serve.engines.llamacpp.sampler import Floats, Sampler, log_softmax, top_indices
from modelkiln_serve.engines.llamacpp.slots import Slot, Slots
from modelkiln_serve.engines.llamacpp.tiles import TiledPrompt, Tiles
from modelkiln_serve.engines.llamacpp.tokenizer import GgufTokenizer
from modelkiln_serve.engines.schemas import unenforceable
from modelkiln_serve.model.spec import ModelSpec

if TYPE_CHECKING:
    from modelkiln_serve.engines.llamacpp.grammar import Constraint, Grammars
    from modelkiln_serve.engines.llamacpp.projector import Projector

# Tokens in one forward pass. It bounds how long a prefill holds up the running replies.
STEP_TOKENS = 512


@dataclass(eq=False)
class _Sequence:
    id: int
    slot: Slot
    pending: list[int]
    """Tokens that the model has yet to see: the rest of the prompt, then the last pick."""
    sampler: Sampler
    constraint: "Constraint | None"
    logprobs: int | None
    tiles: Tiles
    cached_tokens: int | None = None
    """None until the prompt's first chunk is scheduled."""
    decoding: bool = False


def create_context(model: Any, spec: ModelSpec, threads: int | None) -> Any:
    serving = spec.serving
    params = llama_cpp.llama_context_default_params()
    params.n_ctx = serving.context * serving.parallel
    params.n_seq_max = params.n_outputs_max = serving.parallel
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


class LlamaEngine(Engine):
    tokenizer: GgufTokenizer

    def __init__(self, spec: ModelSpec, threads: int | None) -> None:
        model = load_model(spec.path, spec.device)
        self.tokenizer = GgufTokenizer(model)
        self.stop_ids = self.tokenizer.stop_ids | set(spec.serving.stop_token_ids)
        self._context = create_context(model, spec, threads)
        self._capacity = spec.serving.context * spec.serving.parallel
        self._step_tokens: int = llama_cpp.llama_n_batch(self._context)
        self._batch = llama_cpp.llama_batch_init(self._step_tokens, 0, 1)
        self._logits_type = ctypes.c_float * self.tokenizer.size
        self._slots = Slots(model, self._context, spec.serving.parallel)
        self._sequences: dict[int, _Sequence] = {}
        self._projector: Projector | None = None
        if spec.task == "vision":
            from modelkiln_serve.engines.llamacpp import projector

            self._projector = projector.Projector(spec, model, threads)

    @cached_property
    def _grammars(self) -> "Grammars":
        from modelkiln_serve.engines.llamacpp.grammar import Grammars

        return Grammars(self.tokenizer, self.stop_ids)

    def prepare(self, sampling: Sampling) -> Sampling:
        if sampling.json_schema is None:
            return sampling
        return replace(sampling, grammar=self._grammars.constraint(sampling.json_schema))

    def image_prompt_ids(self, prompt: ImagePrompt) -> list[int]:
        if self._projector is None:
            return super().image_prompt_ids(prompt)
        return self._projector.tokenize(prompt, self.tokenizer)

    def has_room(self) -> bool:
        return bool(self._slots.free)

    def start(self, sequence: int, prompt: list[int], sampling: Sampling, max_tokens: int) -> None:
        grammar = sampling.grammar or self.prepare(sampling).grammar
        constraint = grammar.copy() if grammar else None
        tiles = prompt.tiles if isinstance(prompt, TiledPrompt) else Tiles()
        words = [token for token in prompt if token >= 0] if tiles else prompt
        slot, sampler = self._slots.take(prompt), Sampler(sampling, words)
        self._sequences[sequence] = _Sequence(
            sequence, slot, prompt, sampler, constraint, sampling.logprobs, tiles
        )

    def step(self) -> list[Token | Failure]:
        if self._projector and (failure := self._read_tile(self._projector)):
            return [failure]
        chunks = self._schedule()
        if not chunks:
            return []
        last_rows = self._fill_batch(chunks)
        if status := llama_cpp.llama_decode(self._context, self._batch):
            raise RuntimeError(f"llama_decode failed with status {status}: {take_errors()}")
        for sequence, chunk in chunks.items():
            sequence.slot.tokens += chunk
            sequence.slot.position += len(chunk)
        return [self._sample(sequence, self._logits(row)) for sequence, row in last_rows.items()]

    def release(self, sequence: int) -> None:
        self._slots.give_back(self._sequences.pop(sequence).slot)

    def kv_usage(self) -> float:
        return sum(len(one.slot.tokens) for one in self._sequences.values()) / self._capacity

    def cached_tokens(self, sequence: int) -> int | None:
        return self._sequences[sequence].cached_tokens

    def _read_tile(self, projector: "Projector") -> Failure | None:
        """One tile a step, since a tile takes a pass of its own that holds up every reply."""
        for sequence in self._sequences.values():
            slot = sequence.slot
            if sequence.cached_tokens is not None and (
                tile := sequence.tiles.get(len(slot.tokens))
            ):
                if reason := projector.read(tile, self._context, slot.id, slot.position):
                    return Failure(sequence.id, reason)
                slot.tokens += sequence.pending[: tile.tokens]
                slot.position += tile.positions
                sequence.pending = sequence.pending[tile.tokens :]
                break
        return None

    def _schedule(self) -> dict[_Sequence, list[int]]:
        """The tokens of the next pass: decoding first, then chunked prefill by age."""
        chunks = {}
        room = self._step_tokens
        for sequence in sorted(self._sequences.values(), key=lambda one: not one.decoding):
            if room == 0:
                break
            if sequence.cached_tokens is None:
                # As late as possible, so that prompts that came together can share their start.
                self._slots.reuse_prefix(sequence.slot, sequence.pending, sequence.tiles.position)
                sequence.cached_tokens = len(sequence.slot.tokens)
                sequence.pending = sequence.pending[sequence.cached_tokens :]
            count = self._slots.room_before_checkpoint(sequence.slot, room)
            if sequence.tiles:
                count = sequence.tiles.text_ahead(len(sequence.slot.tokens), count)
                if count == 0:
                    continue
            chunks[sequence], sequence.pending = sequence.pending[:count], sequence.pending[count:]
            room -= len(chunks[sequence])
        return chunks

    def _fill_batch(self, chunks: dict[_Sequence, list[int]]) -> dict[_Sequence, int]:
        """Returns the row of the logits of each sequence that has no token left to read."""
        batch, row, last_rows = self._batch, 0, {}
        for sequence, chunk in chunks.items():
            for position, token in enumerate(chunk, sequence.slot.position):
                batch.token[row] = token
                batch.pos[row] = position
                batch.n_seq_id[row] = 1
                batch.seq_id[row][0] = sequence.slot.id
                batch.logits[row] = False
                row += 1
            if not sequence.pending:
                batch.logits[row - 1] = True
                last_rows[sequence] = row - 1
        batch.n_tokens = row
        return last_rows

    def _logits(self, row: int) -> Floats:
        pointer = llama_cpp.llama_get_logits_ith(self._context, row)
        array = self._logits_type.from_address(ctypes.addressof(pointer.contents))
        return np.frombuffer(memoryview(array), np.float32)

    def _sample(self, sequence: _Sequence, logits: Floats) -> Token | Failure:
        logprobs = None if sequence.logprobs is None else log_softmax(logits)
        if sequence.constraint and (error := sequence.constraint.mask(logits)):
            return Failure(sequence.id, str(unenforceable(error)), refused=True)
        token = sequence.sampler.pick(logits)
        if token is None:
            return Failure(sequence.id, "the logits are not finite")
        if sequence.constraint and (error := sequence.constraint.advance(token)):
            return Failure(sequence.id, str(unenforceable(error)), refused=True)
        sequence.pending, sequence.decoding = [token], True
        if logprobs is None:
            return Token(sequence.id, token)
        best = top_indices(logprobs, sequence.logprobs) if sequence.logprobs else ()
        alternatives = tuple((int(other), float(logprobs[other])) for other in best)
        return Token(sequence.id, token, float(logprobs[token]), alternatives)
