"""Derives a model's tool-call format from what its template writes around sample calls."""

from dataclasses import replace

from modelkiln_serve.chat.arguments import STYLES
from modelkiln_serve.chat.arguments.base import SAMPLE, Arguments
from modelkiln_serve.chat.forms import CallForm, Marker, TextForm
from modelkiln_serve.chat.patterns import (
    CALL_ID,
    NAME,
    atoms,
    pattern_of,
    split_after,
    without_start,
)
from modelkiln_serve.chat.reasoning import LONGEST_END
from modelkiln_serve.chat.samples import ANSWER, THOUGHT, Samples, call_id, tool_of, turn_of

NAMES = ("kiln_first", "kiln_second")
CALLS = [(name, SAMPLE) for name in NAMES]
_TYPES = {key: {"type": "string" if isinstance(v, str) else "integer"} for key, v in SAMPLE.items()}
TOOLS = [tool_of(name, _TYPES) for name in NAMES]

_PYTHON_TAG = "<|python_tag|>"


def locate(text: str, name: str = NAMES[0]) -> tuple[Arguments, int, int] | None:
    """Finds the sample arguments in a text, with the first style that recognizes them."""
    return next(filter(None, (style.locate(text, name) for style in STYLES)), None)


def derive_call_form(samples: Samples, text_form: TextForm, template: str) -> CallForm | None:
    """Derives the markers before, between and after calls, or None if no style fits.

    1. Renders one sample call and locates its arguments, which gives their style.
    2. Takes the text before the arguments as a call's head. The head can differ after reasoning or
       after an answer, so those turns are rendered too.
    3. Renders two calls, to learn what separates them.
    4. Takes the text after the arguments as the end marker.
    """
    alone = samples.generated_text(turn_of(CALLS[:1]))
    if not (found := locate(alone)):
        return None
    arguments, start, end = found

    def head_after(word: str, **parts: str) -> str | None:
        text = samples.generated_text(turn_of(CALLS[:1], **parts)).partition(word)[2]
        return _with_placeholders(text[: place[1]]) if (place := locate(text)) else None

    def without_reasoning(head: str) -> str:
        for marker in filter(None, (text_form.think, text_form.think_end)):
            head = without_start(head, marker.text)
        return head

    usual, reasoned = _with_placeholders(alone[:start]), head_after(THOUGHT, reasoning=THOUGHT)
    others = [reasoned, head_after(ANSWER, content=ANSWER)]
    heads = [without_reasoning(head) for head in (usual, *others) if head is not None]
    if _PYTHON_TAG in template or "ipython" in template:
        heads.append(_PYTHON_TAG + heads[0])

    between = [] if atoms(heads[0]) else [";"]
    both = samples.generated_text(turn_of(CALLS))
    if (first := locate(both)) and (second := locate(both[first[2] :], NAMES[1])):
        between = [_with_placeholders(both[first[2] :][: second[1]])]
    tail = split_after(alone[end:], LONGEST_END)[0]
    return CallForm(
        arguments,
        tuple({marker.pattern: marker for marker in map(_marker, heads)}.values()),
        tuple(map(_marker, between)),
        Marker.closing(tail) if atoms(tail) else None,
        usual,
        without_reasoning(usual if reasoned is None else reasoned),
    )


def _with_placeholders(text: str) -> str:
    """Replaces the samples' tool names and call ids with the placeholders NAME and CALL_ID."""
    for index, name in enumerate(NAMES):
        text = text.replace(name, NAME).replace(call_id(index), CALL_ID)
    return text


def _marker(text: str) -> Marker:
    """Makes the marker for the text before a call's arguments."""
    # Mistral's models can leave out the id that their template writes into the history.
    marker, given = Marker.of(text), pattern_of(f"[CALL_ID]{CALL_ID}")
    return replace(marker, pattern=marker.pattern.replace(given, f"(?:{given})?"))


def example(samples: Samples, form: CallForm) -> str:
    """Renders a sample call without the end of its turn, to show the format to the model."""
    text = samples.generated_text(turn_of([("function_name", {"an_argument": "its value"})]))
    stop = samples.chat_format.special_tokens.get("eos_token")
    ending = atoms(samples.generated_text(turn_of(content=ANSWER)).partition(ANSWER)[2])
    for end in filter(None, (stop, *ending[:1])):
        text = text.partition(end)[0]
    return text.removeprefix(form.prefix.removesuffix(form.prefix_after_reasoning)).strip()
