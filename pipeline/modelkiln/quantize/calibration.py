"""Windows of token ids to calibrate on: the user's text, or built-in and sampled text."""

import json
import random
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import AutoTokenizer

from modelkiln.quantize.decoder import Decoder
from modelkiln.quantize.inputs import (
    BUILT_IN_TEXT,
    BUILT_IN_TOKENS,
    Calibration,
    Document,
    read_documents,
)
from modelkiln.quantize.sampling import sample_rows
from modelkiln.recipe.keys import WINDOW
from modelkiln.stages.cache import cached_file, installed, key_of
from modelkiln_serve.common.errors import InputError


def load_tokenizer(calibration: Calibration) -> Any:
    return AutoTokenizer.from_pretrained(
        calibration.folder, trust_remote_code=calibration.trust_remote_code
    )


def _token_ids(tokenizer: Any, document: Document, path: Path) -> list[int]:
    if isinstance(document, str):
        return list(tokenizer(document)["input_ids"])
    if not tokenizer.chat_template:
        raise InputError(f"{path} holds chats, and this model has no chat template; use plain text")
    try:
        return list(tokenizer.apply_chat_template(document)["input_ids"])
    except (TemplateError, TypeError) as error:
        raise InputError(f"the model's chat template refuses a chat in {path}: {error}") from error


def file_windows(tokenizer: Any, path: Path, count: int, length: int) -> list[list[int]]:
    """At most `count` windows, spread over the file. Each begins as a real prompt could."""
    start = tokenizer("")["input_ids"][:1]
    windows: list[list[int]] = []
    window: list[int] = []
    for document in read_documents(path):
        try:
            ids = _token_ids(tokenizer, document, path)
        except InputError:
            if path != BUILT_IN_TEXT or isinstance(document, str):
                raise
            ids = _token_ids(tokenizer, "\n\n".join(turn["content"] for turn in document), path)
        if window and len(window) + len(ids) > length:
            windows.append((window + ids)[:length])
            window = []
        for token in ids:
            window.append(token)
            if len(window) == length:
                windows.append(window)
                window = list(start)
    if not windows:
        raise InputError(
            f"the calibration text {path} has {len(window)} tokens; give at least {length}, "
            "and thousands for a good result"
        )
    count = min(count, len(windows))
    return [windows[index * len(windows) // count] for index in range(count)]


def _sampled_windows(
    calibration: Calibration, decoder: Decoder, tokenizer: Any, count: int, length: int
) -> list[list[int]]:
    def sample(path: Path) -> None:
        rows = sample_rows(decoder, tokenizer, count, length, calibration.seed)
        # A third start in mid-sentence, as the text after a shifted or cut context does.
        chance, kept = random.Random(calibration.seed), len(tokenizer("")["input_ids"][:1])
        for row in rows[::3]:
            cut = chance.randrange(kept, length)
            row[kept:] = row[cut:] + row[kept:cut]
        path.write_text(json.dumps(rows), encoding="utf-8")

    tools = installed("torch", "transformers")
    key = key_of((calibration.fingerprint, count, length, calibration.seed, tools), "calibration")
    return list(json.loads(cached_file("calibration.json", key, sample).read_bytes()))


def window_length(decoder: Decoder) -> int:
    return min(WINDOW, getattr(decoder.config, "max_position_embeddings", None) or WINDOW)


def calibration_windows(calibration: Calibration, decoder: Decoder) -> torch.Tensor:
    """Token ids [windows, tokens]."""
    tokenizer, length = load_tokenizer(calibration), window_length(decoder)
    count = max(1, calibration.tokens // length)
    if calibration.text:
        return torch.tensor(file_windows(tokenizer, calibration.text, count, length))
    # The built-in text is more varied than a model's own, and takes no time to write.
    windows = file_windows(tokenizer, BUILT_IN_TEXT, count, length)
    if calibration.tokens > max(BUILT_IN_TOKENS) and (lacking := count - len(windows)):
        windows += _sampled_windows(calibration, decoder, tokenizer, lacking, length)
    return torch.tensor(windows)
