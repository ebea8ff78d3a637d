"""Wraps the tokenizer and detokenizer IRs of a model folder."""

import json
import re
from pathlib import Path
from typing import Any

import openvino_genai

from modelkiln_serve.common.errors import GateError
from modelkiln_serve.engines.base import ChatFormat, Tokenizer
from modelkiln_serve.engines.control_tokens import encode_with_cuts, is_control_token

_BYTE_TOKEN = re.compile(rb"<0x([0-9A-F]{2})>")
_SYMBOL = re.compile(r"[^\w\s▁]")
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token")


class IrTokenizer(Tokenizer):
    """GenAI's tokenizer, with the chat templates and stop tokens from the folder's files."""

    def __init__(self, folder: Path) -> None:
        for name in ("tokenizer.xml", "tokenizer.bin", "detokenizer.xml", "detokenizer.bin"):
            if not (folder / f"openvino_{name}").is_file():
                raise GateError(f"{folder} has no openvino_{name}; export the model again")
        try:
            self.genai = openvino_genai.Tokenizer(folder)
            self._raw = {token: text for text, token in self.genai.get_vocab().items()}
        except RuntimeError as error:
            raise GateError(f"OpenVINO cannot load the tokenizer in {folder}: {error}") from error
        self.size = max(self._raw) + 1
        self.longest_token_bytes = max(map(len, self._raw.values()))
        self.stop_ids = _stop_ids(folder, self.genai)
        self.chat_format = _chat_format(folder, self.genai, _control_tokens(self.genai, self._raw))
        # Behind another token, a token keeps the leading space that a detokenizer would strip.
        self._anchor = self.encode("a", add_special=False)
        self._anchor_length = len(self.decode(self._anchor))
        # Each call of the detokenizer is an inference, too slow to make for every token.
        self._pieces: dict[int, bytes] = {}
        self._special: dict[int, bool] = {}

    def encode(self, text: str, *, add_special: bool) -> list[int]:
        return encode_with_cuts(self._encode, text, add_special=add_special)

    def _encode(self, text: str, *, add_special: bool) -> list[int]:
        ids = self.genai.encode(text, add_special_tokens=add_special).input_ids
        return list(ids.data[0].tolist())

    def decode(self, ids: list[int]) -> str:
        return str(self.genai.decode(ids, skip_special_tokens=False)) if ids else ""

    def piece(self, token: int) -> bytes:
        if token not in self._pieces:
            self._pieces[token] = self._read_piece(token)
        return self._pieces[token]

    def is_special(self, token: int) -> bool:
        if token not in self._special:
            self._special[token] = not self.genai.decode([*self._anchor, token])[
                self._anchor_length :
            ]
        return self._special[token]

    def _read_piece(self, token: int) -> bytes:
        # An embedding can be padded beyond the vocabulary.
        raw: bytes = self._raw.get(token, b"")
        if byte := _BYTE_TOKEN.fullmatch(raw):
            return bytes([int(byte[1], 16)])
        if not raw or raw.decode(errors="ignore").encode() != raw:
            return raw  # A part of a character, which the detokenizer would replace.
        return self.decode([*self._anchor, token])[self._anchor_length :].encode()


def _read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise GateError(f"{path} is not valid JSON ({error}); export the model again") from error
    return document if isinstance(document, dict) else {}


def _stop_ids(folder: Path, genai: Any) -> frozenset[int]:
    named = _read_json(folder / "generation_config.json").get("eos_token_id")
    ids = [genai.get_eos_token_id(), *(named if isinstance(named, list) else [named])]
    return frozenset(token for token in ids if isinstance(token, int) and token >= 0)


def _control_tokens(genai: Any, raw: dict[int, bytes]) -> frozenset[str]:
    """Finds the vocabulary's control tokens.

    An IR does not flag special tokens, so they are recognized by the detokenizer leaving them out.
    """
    texts = {token: text.decode(errors="replace") for token, text in raw.items()}
    with_symbols = {
        token: text
        for token, text in texts.items()
        if _SYMBOL.search(text) and "\ufffd" not in text and not _BYTE_TOKEN.fullmatch(raw[token])
    }
    shown = genai.decode([[token] for token in with_symbols]) if with_symbols else []
    pairs = zip(with_symbols.values(), shown, strict=True)
    return frozenset(text for text, left in pairs if is_control_token(text, special=not left))


def _chat_format(folder: Path, genai: Any, control_tokens: frozenset[str]) -> ChatFormat:
    """Reads the chat templates and named tokens, from the folder's files before the IR.

    In the IR, GenAI may have rewritten the template for its own engine.
    """
    config = _read_json(folder / "tokenizer_config.json")
    listed = config.get("chat_template")
    if isinstance(listed, list):
        templates = {entry["name"]: entry["template"] for entry in listed}
    else:
        templates = {"default": listed}
    files = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / "additional_chat_templates" / "tool_use.jinja",
    }
    templates |= {name: path.read_text("utf-8") for name, path in files.items() if path.is_file()}
    tokens = {"bos_token": genai.get_bos_token(), "eos_token": genai.get_eos_token()}
    for name in _NAMED_TOKENS:
        if value := config.get(name):
            tokens[name] = value["content"] if isinstance(value, dict) else value
    return ChatFormat(
        templates.get("default") or genai.get_original_chat_template() or None,
        templates.get("tool_use"),
        {name: text for name, text in tokens.items() if text},
        control_tokens,
    )
