"""Tokenizes with the vocabulary inside a GGUF file."""

import ctypes
from typing import Any

import llama_cpp

from modelkiln_serve.engines.base import ChatFormat, Tokenizer
from modelkiln_serve.engines.control_tokens import encode_with_cuts, is_control_token


class GgufTokenizer(Tokenizer):
    def __init__(self, model: Any) -> None:
        """Reads the vocabulary of a `llama_model` pointer, which must outlive this object."""
        self.pointer = vocab = llama_cpp.llama_model_get_vocab(model)
        self.size = llama_cpp.llama_vocab_n_tokens(vocab)
        tokens = range(self.size)
        self.stop_ids = frozenset(t for t in tokens if llama_cpp.llama_vocab_is_eog(vocab, t))
        texts: list[bytes] = [llama_cpp.llama_vocab_get_text(vocab, token) for token in tokens]
        self.longest_token_bytes = max(map(len, texts), default=1)
        self._new_buffer = ctypes.c_char * (self.longest_token_bytes * 2 + 16)
        named = {
            "bos_token": llama_cpp.llama_vocab_bos(vocab),
            "eos_token": llama_cpp.llama_vocab_eos(vocab),
            "pad_token": llama_cpp.llama_vocab_pad(vocab),
        }
        self.chat_format = ChatFormat(
            _template(model, None),
            _template(model, b"tool_use"),
            {name: self.piece(t).decode(errors="replace") for name, t in named.items() if t >= 0},
            _control_tokens(vocab, texts),
        )

    def encode(self, text: str, *, add_special: bool) -> list[int]:
        return encode_with_cuts(self._encode, text, add_special=add_special)

    def _encode(self, text: str, *, add_special: bool) -> list[int]:
        data = text.encode()
        room = len(data) + 8
        while True:
            ids = (llama_cpp.llama_token * room)()
            count = llama_cpp.llama_tokenize(
                self.pointer, data, len(data), ids, room, add_special, True
            )
            if count >= 0:
                return list(ids[:count])
            room = -count

    def decode(self, ids: list[int]) -> str:
        # llama_detokenize would also "clean up" the spaces before punctuation.
        text = b"".join(map(self.piece, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.adds_leading_space else text

    def piece(self, token: int) -> bytes:
        if not 0 <= token < self.size:
            raise ValueError(f"token {token} is outside the vocabulary of {self.size}")
        buffer = self._new_buffer()  # Several threads decode at once.
        length = llama_cpp.llama_token_to_piece(self.pointer, token, buffer, len(buffer), 0, True)
        return buffer.raw[:length]

    def is_special(self, token: int) -> bool:
        return bool(llama_cpp.llama_vocab_is_control(self.pointer, token))


def _control_tokens(vocab: Any, texts: list[bytes]) -> frozenset[str]:
    special = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
    added = (
        (text.decode(errors="replace"), kind)
        for token, text in enumerate(texts)
        if (kind := llama_cpp.llama_vocab_get_attr(vocab, token))
        & (special | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED)
    )
    return frozenset(t for t, kind in added if is_control_token(t, special=bool(kind & special)))


def _template(model: Any, name: bytes | None) -> str | None:
    template: bytes | None = llama_cpp.llama_model_chat_template(model, name)
    return template.decode(errors="replace") if template else None
