"""What the source gives on a text: its likeliest next tokens, or its vectors or ranking scores."""

import zipfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from modelkiln_serve.common.errors import GateError

TOP_TOKENS = 256
WINDOW_TOKENS = 256


def _absent() -> NDArray[Any]:
    return np.zeros(0, np.int32)


@dataclass(frozen=True)
class _Stored:
    def save(self, path: Path) -> None:
        arrays: dict[str, Any] = asdict(self)
        np.savez_compressed(path, **arrays)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with np.load(path) as arrays:
                return cls(**arrays)
        except (OSError, ValueError, TypeError, zipfile.BadZipFile) as error:
            raise GateError(f"{path} is missing or damaged: {error}") from error


@dataclass(frozen=True)
class ReferenceLogprobs(_Stored):
    """Windows lie end to end. Row `i` of the last three predicts the token after `tokens[i]`."""

    kinds: NDArray[np.str_]
    lengths: NDArray[np.int64]
    tokens: NDArray[np.int32]
    next_logprobs: NDArray[np.float32]
    top_ids: NDArray[np.int32]
    top_logprobs: NDArray[np.float32]
    deep_tokens: NDArray[np.int32] = field(default_factory=_absent)
    """One long window, of which only `deep_rows` are scored. Version 1 files have none."""
    deep_rows: NDArray[np.int64] = field(default_factory=_absent)
    deep_top_ids: NDArray[np.int32] = field(default_factory=_absent)
    deep_top_logprobs: NDArray[np.float32] = field(default_factory=_absent)

    def spans(self) -> list[slice]:
        ends = np.cumsum(self.lengths).tolist()
        return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]

    def windows(self) -> list[list[int]]:
        return [self.tokens[span].tolist() for span in self.spans()]


@dataclass(frozen=True)
class EncoderOutputs(_Stored):
    passages: NDArray[np.str_]
    queries: NDArray[np.str_]
    values: NDArray[np.float32]
    """A vector for each passage; or for each query, a score for each passage."""
