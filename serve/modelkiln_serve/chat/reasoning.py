"""Derives the markers around reasoning and around the answer."""

import re

from modelkiln_serve.chat.forms import Marker, TextForm
from modelkiln_serve.chat.patterns import atoms, is_tag, shared_atoms, split_after, without_start
from modelkiln_serve.chat.samples import ANSWER, THOUGHT, Samples, turn_of

THINK_START, THINK_END = "<think>", "</think>"
# For templates that drop the reasoning of earlier turns, and so show no sample of it.
_KNOWN_PAIRS = (
    (THINK_START, THINK_END),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),
)
_THINKING = re.compile("think|thought|reason", re.IGNORECASE)
# The most atoms of an end marker. Some templates put a whole turn of instructions after it.
LONGEST_END = 12


def derive_text_form(samples: Samples, template: str) -> TextForm:
    """Derives the markers by comparing a sample turn with reasoning to one without."""
    plain, found, end = samples.generated_text(turn_of(content=ANSWER)).partition(ANSWER)
    if not found:
        plain = ""
    reasoned = samples.generated_text(turn_of(content=ANSWER, reasoning=THOUGHT))
    opening, closing, prefix = _shown_pair(reasoned, plain, samples.prompt) or _known_pair(template)
    answer = without_start(without_start(plain, opening), closing)
    # The text before an answer is a marker only if it has a tag, or if it is the recipient that
    # Functionary writes after the prompt's `>>>`.
    has_answer = any(map(is_tag, atoms(answer))) or samples.prompt.endswith(">>>")
    end = split_after(end, LONGEST_END)[0]
    has_end = atoms(end) and is_tag(atoms(end)[0]) and (has_answer or len(atoms(closing)) > 1)
    return TextForm(
        Marker.of(opening) if closing else None,
        Marker.of(closing) if closing else None,
        (Marker.of(answer),) if has_answer and atoms(answer) else (),
        Marker.closing(end) if has_end else None,
        plain if has_answer or closing else "",
        answer if prefix is None else prefix,
    )


def _shown_pair(reasoned: str, plain: str, prompt: str) -> tuple[str, str, str] | None:
    """Reads the reasoning's markers from a rendered sample, if the template kept its reasoning.

    Returns the opening marker, the closing marker, and the text between that and the answer.
    """
    opening, _, rest = reasoned.partition(THOUGHT)
    between, found, _ = rest.partition(ANSWER)
    if not found or not (parts := atoms(between)):
        return None
    # Text that also precedes an answer without reasoning is not part of the closing marker.
    count = len(parts) - shared_atoms(parts[::-1], atoms(plain)[::-1]) or len(parts)
    closing, prefix = split_after(between, 1 if _THINKING.search(parts[0]) else count)
    if not atoms(opening):
        last = atoms(prompt[-200:])
        count = 1 if last and _THINKING.search(last[-1]) else 3
        opening = split_after(prompt[-200:], max(0, len(last) - count))[1]
        if not _THINKING.search(opening):
            return None
    return opening, closing, prefix


def _known_pair(template: str) -> tuple[str, str, None]:
    """Looks for a well-known pair of reasoning markers in the template's source."""
    known = (pair for pair in _KNOWN_PAIRS if pair[0] in template or pair[1] in template)
    return *next(known, ("", "")), None
