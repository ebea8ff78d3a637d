"""Defines the markers of Harmony, the reply format of gpt-oss.

A reply is a series of messages, each with a header that names its channel and perhaps a recipient.
The markers cannot be derived, since the model writes headers that its template does not.
"""

from modelkiln_serve.chat.arguments.json_object import JsonArguments
from modelkiln_serve.chat.forms import CallForm, Marker, TextForm
from modelkiln_serve.chat.patterns import NAME, pattern_of

_NEXT = "<|start|>assistant"
_FINAL = "<|channel|>final<|message|>"
_CALL = f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>"
_CHANNEL, _TO = r"<\|channel\|>\s*(?:commentary|analysis)\s*", pattern_of(f"to=functions.{NAME}")
_BODY = r"\s*(?:<\|constrain\|>\s*)?\w*\s*<\|message\|>"

TEXT_FORM = TextForm(
    Marker.of("<|channel|>analysis<|message|>"),
    Marker.of("<|end|>"),
    (Marker(_FINAL, r"<\|channel\|>\s*(?:final|commentary)" + _BODY), Marker.of(_NEXT)),
    Marker.of("<|end|>"),
    _FINAL,
    _NEXT + _FINAL,
)
CALL_FORM = CallForm(
    JsonArguments(),
    (Marker(_CALL, _CHANNEL + _TO + _BODY), Marker(NAME, rf"{_TO}\s*{_CHANNEL}{_BODY}")),
    end=Marker("<|call|><|end|>", r"<\|(?:call|end)\|>"),
    prefix=_CALL,
    prefix_after_reasoning=_NEXT + _CALL,
)


def is_harmony(template: str) -> bool:
    return "<|channel|>" in template and "<|message|>" in template
