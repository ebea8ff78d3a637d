"""Checks answers against what their cases expect.

It runs in a child process, which can be interrupted, because matching a regular expression (also
one in a schema) can take for ever.
"""

import json
import re
import signal
import unicodedata
from collections.abc import Callable
from typing import Any, NoReturn

from modelkiln.cases.model import Answer, Case, Json, ToolCall

CPU_SECONDS = 1
# A sign counts only where it cannot be a hyphen, and a comma only before groups of three digits.
_SIGN, _WHOLE = r"(?<![\w)])-", r"\d{1,3}(?:,\d{3})+(?!\d)|\d+"
_NUMBER = re.compile(rf"(?:{_SIGN})?(?:(?:{_WHOLE})(?:\.\d+)?|(?<![\w.])\.\d+)")
# A letter or digit of a script that separates words by spaces, unlike Thai or Chinese.
_WORD_SIGN = r"[^\W\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\ud7ff]"
# A line that starts with a tag named for a call, such as <tool_call> or [TOOL_CALLS].
_CALL_TAG = re.compile(r"(?im)^[ \t]*[<\[][^<>\[\]\s]*(?:tool|function)[\W_]?call")


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def _numbers(text: str) -> list[float]:
    found = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))
    return [float(number.replace(",", "")) for number in found]


def _number(wanted: float, answer: Answer) -> str | None:
    if not (numbers := _numbers(answer.text)):
        return "the reply has no number"
    return None if numbers[-1] == wanted else f"the reply's last number is {numbers[-1]:.15g}"


def _answer(wanted: str, answer: Answer) -> str | None:
    """Looks for a number by its value, and for other text as whole words."""
    words, reply = _folded(wanted).removesuffix(".") or wanted, _folded(answer.text)
    if _NUMBER.fullmatch(words):
        # What stands before an equals sign only repeats the question.
        is_there = _numbers(words)[0] in _numbers(reply.rpartition("=")[2])
    elif words in ("yes", "no"):
        is_there = re.findall(r"\b(?:yes|no)\b", reply)[:1] == [words]
    else:
        if len(words) == 1:  # The choice "A" is not the word "a".
            words, reply = wanted.strip()[0], answer.text
        start = f"(?<!{_WORD_SIGN})" if re.match(_WORD_SIGN, words) else ""
        end = f"(?!{_WORD_SIGN})" if re.match(_WORD_SIGN, words[-1]) else ""
        is_there = bool(re.search(start + re.escape(words) + end, reply))
    return None if is_there else f"the reply lacks {wanted!r}"


def _equals(wanted: str, answer: Answer) -> str | None:
    same = len({unicodedata.normalize("NFC", t.strip()) for t in (wanted, answer.text)}) == 1
    return None if same else "the reply is another"


def _contains(wanted: list[str], answer: Answer) -> str | None:
    return next(
        (f"the reply lacks {w!r}" for w in wanted if _folded(w) not in _folded(answer.text)), None
    )


def _not_contains(banned: list[str], answer: Answer) -> str | None:
    return next(
        (f"the reply has {b!r}" for b in banned if _folded(b) in _folded(answer.text)), None
    )


def _regex(pattern: str, answer: Answer) -> str | None:
    return None if re.search(pattern, answer.text.strip()) else "the regex does not match"


def _json_schema(schema: Json, answer: Answer) -> str | None:
    from jsonschema import exceptions, validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    # Given an empty registry, jsonschema fetches no remote reference.
    validator = validators.validator_for(schema)(schema, registry=Registry())
    try:
        error = exceptions.best_match(validator.iter_errors(json.loads(answer.text)))
    except ValueError:
        return "the reply is not JSON"
    except (Unresolvable, RecursionError):
        return "the schema has a $ref that leads nowhere, or in a circle"
    return error and f"the reply breaks the schema at {error.json_path}: {error.message[:200]}"


def _tool_call(wanted: ToolCall, answer: Answer) -> str | None:
    if not (calls := [call for call in answer.calls if call["name"] == wanted.name]):
        return f"it does not call {wanted.name}"
    for call in calls:
        try:
            if wanted.arguments.items() <= json.loads(call["arguments"]).items():
                return None
        except (ValueError, AttributeError):
            continue
    return f"it calls {wanted.name} with other arguments"


def _no_tool_call(_: bool, answer: Answer) -> str | None:
    """Fails a call, and also a malformed one, which the server's parser leaves in the text."""
    if answer.calls:
        return f"it calls {answer.calls[0]['name']}"
    return "it writes a malformed call" if _CALL_TAG.search(answer.text) else None


def _first(wanted: int, answer: Answer) -> str | None:
    return None if answer.best == wanted else f"document {answer.best} comes before {wanted}"


_CHECKS: dict[str, Callable[[Any, Answer], str | None]] = {
    "answer": _answer,
    "number": _number,
    "equals": _equals,
    "contains": _contains,
    "not_contains": _not_contains,
    "regex": _regex,
    "json_schema": _json_schema,
    "tool_call": _tool_call,
    "no_tool_call": _no_tool_call,
    "top": _first,
    "nearest": _first,
}


def fault_of(case: Case, answer: Answer) -> str | None:
    """Says why the answer fails its case, or returns None if it passes."""
    if answer.refusal:
        return answer.refusal
    if answer.cut and not answer.text.strip() and not answer.calls:
        return f"it had not begun its answer after {case.max_tokens} tokens; raise max_tokens"
    faults = (_CHECKS[kind](getattr(case.expect, kind), answer) for kind in case.expect.kinds)
    fault = next(filter(None, faults), None)
    return f"{fault} (cut at {case.max_tokens} tokens)" if fault and answer.cut else fault


def _interrupt(*_: object) -> NoReturn:
    raise TimeoutError


def judge(pairs: list[tuple[Case, Answer]]) -> list[str | None]:
    """Returns, for each case and answer, why it fails, or None if it passes.

    The limit on each case counts CPU time, so that a busy machine fails no case.
    """
    signal.signal(signal.SIGVTALRM, _interrupt)
    faults: list[str | None] = []
    for case, answer in pairs:
        signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
        try:
            faults.append(fault_of(case, answer))
        except TimeoutError:
            faults.append(f"matching took over {CPU_SECONDS} s; simplify the regex or schema")
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    return faults
