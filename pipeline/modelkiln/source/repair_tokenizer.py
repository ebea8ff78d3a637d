"""Makes transformers read a tokenizer as the checkpoint's own files define it. Runs in a job.

transformers 5 rebuilds a tokenizer from its class, and converters inherit that reading.
"""

import json
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer

from modelkiln.source import prompts
from modelkiln.source.describe_tokenizer import load_tokenizer
from modelkiln.source.small_files import write_json
from modelkiln_serve.common.documents import read_optional_json

_AS_WRITTEN = "PreTrainedTokenizerFast"


def _with_sentencepiece_merges(tokenizer: Any, file: Path) -> dict[str, Any] | None:
    """Returns a tokenizer.json that merges as the SentencePiece model does, if that differs.

    SentencePiece ranks merges by the pieces' scores, whereas transformers 5 goes by their ids.
    """
    document: dict[str, Any] = json.loads(tokenizer.backend_tokenizer.to_str())
    if document["model"]["type"] != "BPE":
        return None
    own = SentencePieceProcessor(model_file=str(file))
    if all(
        own.encode(t) == tokenizer.encode(t, add_special_tokens=False) for t in prompts.COMMON_TEXTS
    ):
        return None
    vocabulary = document["model"]["vocab"]
    merges = [
        (own.get_score(own.piece_to_id(piece)), cut, len(piece) - cut, piece)
        for piece in vocabulary
        for cut in range(1, len(piece))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
    merges.sort(reverse=True)
    document["model"]["merges"] = [[piece[:cut], piece[cut:]] for _, cut, _, piece in merges]
    return document


def _is_misread(tokenizer: Any, file: Path) -> bool:
    literal = Tokenizer.from_file(str(file))
    literal.no_padding()
    literal.no_truncation()
    # Check only BPE. Other kinds have settings that rightly override the file, such as
    # do_lower_case.
    if type(literal.model).__name__ != "BPE":
        return False
    texts = [*prompts.COMMON_TEXTS, *prompts.RARE_TEXTS]
    texts += [f"{token}{texts[0]}" for token in tokenizer.all_special_tokens[:1]]
    return any(
        literal.encode(text, add_special_tokens=False).ids
        != tokenizer.encode(text, add_special_tokens=False)
        for text in texts
    )


def repair_tokenizer(folder: Path, output: Path, trust_remote_code: bool) -> list[str]:
    """Writes the files that change into `output`, and returns what changed."""
    tokenizer, file = load_tokenizer(folder, trust_remote_code), folder / "tokenizer.json"
    config = read_optional_json(folder / "tokenizer_config.json")
    if not tokenizer.is_fast or (trust_remote_code and config.get("auto_map")):
        return []
    if file.is_file():
        if not _is_misread(tokenizer, file):
            return []
        change = f"it follows tokenizer.json, from which {type(tokenizer).__name__} departs"
    else:
        model = folder / "tokenizer.model"
        if not (document := model.is_file() and _with_sentencepiece_merges(tokenizer, model)):
            return []
        write_json(output / file.name, document)
        change = "a tokenizer.json is made that merges as tokenizer.model does"
    # Write out the special tokens, since the class that is being replaced may have supplied them.
    config = tokenizer.special_tokens_map | config | {"tokenizer_class": _AS_WRITTEN}
    write_json(output / "tokenizer_config.json", config)
    return [change]
