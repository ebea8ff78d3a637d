"""Holds a checkpoint's tensor names, shapes and types against what its config implies."""

import re
from collections import Counter
from dataclasses import replace

from modelkiln.common.wording import grouped, name_pattern, truncated_list
from modelkiln.source.reference import ModelInfo, Shapes
from modelkiln.source.weight_files import SourceError, StoredTensor

_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


def _module(name: str) -> str:
    return name_pattern(name).rpartition(".")[0]


def _named_as_expected(stored: list[StoredTensor], expected: Shapes, prefix: str) -> Shapes:
    """A checkpoint of the bare model lacks the prefix, as GPT-2's does."""
    prefixed = any(tensor.name.startswith(f"{prefix}.") for tensor in stored)
    return {
        t.name if prefixed or t.name in expected else f"{prefix}.{t.name}": t.shape for t in stored
    }


def check_headers(stored: list[StoredTensor] | None, info: ModelInfo) -> list[str]:
    """Raises SourceError for a fault, and returns what is only worth knowing."""
    rows, tokens = info.loaded_tensors[info.embedding][0], info.tokenizer.size
    if tokens > rows:
        raise SourceError(
            f"the tokenizer has {tokens} tokens and the embedding only {rows} rows: tokens were "
            "added without resizing it; call resize_token_embeddings and save the model again"
        )
    if stored is None:
        return []
    plain = info.plain_name
    stored = [replace(tensor, name=plain(tensor.name)) for tensor in stored]
    forms = (info.saved_tensors, info.loaded_tensors)
    expected = max(
        ({plain(name): shape for name, shape in form.items()} for form in forms),
        key=lambda form: len(form.keys() & {tensor.name for tensor in stored}) / len(form),
    )
    found = _named_as_expected(stored, expected, info.prefix)
    ignorable = re.compile("|".join(info.ignorable))
    # An original need not be saved if its tied copy is.
    copies = {plain(original): plain(copy) for copy, original in info.tied.items()}
    missing = [
        name
        for name in info.untied(expected)
        if name not in found and copies.get(name) not in found and not ignorable.search(name)
    ]
    extra = [name for name in found if name not in expected and not ignorable.search(name)]
    modules = set(map(_module, expected))
    surplus = [name for name in extra if _module(name) in modules]
    misshapen = [
        f"{name} has shape {list(found[name])}, and config.json implies {list(shape)}"
        for name, shape in expected.items()
        if found.get(name, shape) != shape
    ]
    problems = [truncated_list(misshapen, 3, "; ")] if misshapen else []
    if quantized := [t.name for t in stored if t.name in expected and t.dtype not in _FLOAT_TYPES]:
        problems = [f"{grouped(quantized)} is already quantized; use the full-precision weights"]
    if twice := [name for name, count in Counter(t.name for t in stored).items() if count > 1]:
        problems.append(f"more than one shard holds {grouped(twice)}")
    if missing:
        untied = not info.tied and any("head" in name for name in missing)
        hint = " (tie_word_embeddings is false, so the head must be saved)" if untied else ""
        problems.append(f"the checkpoint lacks {grouped(missing)}, which config.json implies{hint}")
    if surplus:
        problems.append(f"config.json has no place for the checkpoint's {grouped(surplus)}")
    if problems:
        raise SourceError("; ".join([*problems, "correct the config, or save the model again"]))
    return [f"the model does not use the checkpoint's {grouped(extra)}"] if extra else []
