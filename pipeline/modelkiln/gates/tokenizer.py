"""`tokenizer` checks that token ids, rendered chats and stop tokens equal the source's.

The checks run in a child, on the very vocabulary and template renderer that the server uses.
"""

from collections.abc import Sequence
from pathlib import Path

from modelkiln.common.findings import Findings
from modelkiln.gates.context import GateContext
from modelkiln.gates.parsing import check_parsing
from modelkiln.source import prompts
from modelkiln.source.reference import TextCase, TokenizerFacts
from modelkiln_serve.chat.template import render_chat
from modelkiln_serve.engines import load_tokenizer, require_library
from modelkiln_serve.engines.base import RefusedError, Tokenizer
from modelkiln_serve.model.settings import Format

_SHOWN_IDS = 16
_FIXED_DATE = {"strftime_now": prompts.fixed_date}
_KINDS = {text: kind for kind, text in prompts.PLAIN_TEXTS.items()}
_TOKENS_A_LETTER = 1.25
_REMEDY = "try the other --format, or for GGUF the target's pre_tokenizer"


def check(ctx: GateContext, findings: Findings) -> None:
    subject, own_texts = ctx.subject, ctx.source.own_texts if ctx.source else ()
    require_library(subject.format)
    facts = ctx.reference.info.tokenizer if ctx.reference else None
    is_encoder = subject.facts().task_config.is_encoder
    job = ctx.run.job(compare, "the runtime's tokenizer", fresh=True, timeout=ctx.options.timeout)
    found = job(subject.format, subject.path, facts, own_texts, is_encoder)
    vars(findings).update(vars(found))
    subject.inspector.check_vocabulary(subject.path, findings)


def compare(
    format: Format,
    path: Path,
    facts: TokenizerFacts | None,
    own: Sequence[TextCase],
    is_encoder: bool,
) -> Findings:
    """Compares the runtime's tokenizer with the source's `facts`, if any. It runs as a job."""
    tokenizer, findings = load_tokenizer(format, path), Findings()
    try:
        if is_encoder:
            _check_encoder(tokenizer, facts, findings)
        elif facts:
            _compare_texts(tokenizer, facts, findings)
            _compare_decoding(tokenizer, facts, findings)
            _compare_stops(tokenizer, facts, findings)
            _compare_chats(tokenizer, facts, findings)
            findings.summary = (
                f"ids on {len(facts.texts)} texts, {len(facts.chats)} rendered chats and the stop "
                "tokens agree with the source"
            )
        else:
            _check_alone(tokenizer, findings)
            findings.summary = "it decodes what it encodes (no source given to compare with)"
        if facts and not findings.problems:
            _compare_own_texts(tokenizer, facts, own, findings)
        if not (is_encoder or findings.problems) and tokenizer.chat_template:
            check_parsing(tokenizer, findings)
    except RefusedError as error:
        findings.fail(f"the runtime cannot render the chat template: {error}")
    return findings


def _difference(text: str, source: list[int], artifact: list[int]) -> str:
    first = next((i for i, (a, b) in enumerate(zip(source, artifact, strict=False)) if a != b), 0)
    start = max(0, first - 4)

    def shown(ids: list[int]) -> str:
        part = ", ".join(map(str, ids[start : start + _SHOWN_IDS]))
        return f"[{'..., ' * bool(start)}{part}{', ...' * (len(ids) > start + _SHOWN_IDS)}]"

    return f"{text[:120]!a} is {shown(source)} in the source and {shown(artifact)} in the artifact"


def _lacks_only_the_mark(tokenizer: Tokenizer, facts: TokenizerFacts, case: TextCase) -> bool:
    """Tells whether the ids differ only by SentencePiece's space mark before the first word."""
    if facts.marks_after_special or not facts.template:
        return False
    return tokenizer.encode(f" {case.text}", add_special=case.add_special) in case.ids


def _compare_texts(tokenizer: Tokenizer, facts: TokenizerFacts, findings: Findings) -> None:
    differing = [
        (case, ids)
        for case in facts.texts
        if (ids := tokenizer.encode(case.text, add_special=case.add_special)) not in case.ids
    ]
    if unmarked := [case for case, _ in differing if _lacks_only_the_mark(tokenizer, facts, case)]:
        differing = [(case, ids) for case, ids in differing if case not in unmarked]
        findings.warn(
            "a plain prompt gets no space mark before its first word, as it does in the source: "
            "llama.cpp would put one after every special token of a chat too"
        )
    if common := [(case, ids) for case, ids in differing if not case.rare]:
        case, ids = common[0]
        what = "special tokens (BOS doubled or dropped)" if case.add_special else "token ids"
        findings.fail(f"{what} differ: {_difference(case.text, case.ids[0], ids)}")
    elif plain := [(case, ids) for case, ids in differing if _is_known(tokenizer, case)]:
        (case, ids), kinds = plain[0], ", ".join(_KINDS[case.text] for case, _ in plain)
        findings.fail(
            f"token ids differ on text that the source knows ({kinds}): "
            f"{_difference(case.text, case.ids[0], ids)}; {_REMEDY}"
        )
    elif differing:
        case, ids = differing[0]
        findings.warn(f"ids differ on rare text: {_difference(case.text, case.ids[0], ids)}")


def _is_known(tokenizer: Tokenizer, case: TextCase) -> bool:
    """Tells whether this is plain text that the source's vocabulary has tokens for.

    A vocabulary that lacks a script gives its unknown token, or spells each letter in several.
    """
    if case.text not in _KINDS or len(ids := case.ids[0]) > _TOKENS_A_LETTER * len(case.text):
        return False
    return not any(token < tokenizer.size and tokenizer.is_special(token) for token in ids)


def _compare_own_texts(
    tokenizer: Tokenizer, facts: TokenizerFacts, own: Sequence[TextCase], findings: Findings
) -> None:
    for case in own:
        ids = tokenizer.encode(case.text, add_special=False)
        if ids not in case.ids and not _lacks_only_the_mark(tokenizer, facts, case):
            difference = _difference(case.text, case.ids[0], ids)
            findings.fail(f"token ids differ on your own text: {difference}; {_REMEDY}")
            return
    findings.summary += "; so do ids on your own text" * bool(own)


def _compare_decoding(tokenizer: Tokenizer, facts: TokenizerFacts, findings: Findings) -> None:
    # The first text is plain ASCII, which every detokenizer gives back exactly.
    plain = facts.texts[0]
    if findings.problems:
        return
    if (back := tokenizer.decode(plain.ids[0])).strip().lower() != plain.text.lower():
        findings.fail(f"the detokenizer turns {plain.text!a} into {back!a}")


def _check_encoder(tokenizer: Tokenizer, facts: TokenizerFacts | None, findings: Findings) -> None:
    """Checks only an encoder's token ids, since it never decodes, chats or stops."""
    if facts:
        _compare_texts(tokenizer, facts, findings)
        findings.summary = f"ids on {len(facts.texts)} texts agree with the source"
        return
    text = prompts.COMMON_TEXTS[0]
    if len(set(ids := tokenizer.encode(text, add_special=False))) < len(text.split()) // 2:
        findings.fail(f"it does not tell words apart: {text!a} is {ids}")
    findings.summary = "it tells words apart (no source given to compare with)"


def _compare_stops(tokenizer: Tokenizer, facts: TokenizerFacts, findings: Findings) -> None:
    def named(token: int) -> str:
        return f"{token} ({tokenizer.decode([token])!a})" if token < tokenizer.size else str(token)

    essential = facts.stop_ids[:1] if facts.end_of_turn is None else [facts.end_of_turn]
    for token in sorted(set(facts.stop_ids) - tokenizer.stop_ids):
        if token in essential:
            findings.fail(
                f"the source stops on token {named(token)}, and the artifact would run on"
            )
        else:
            findings.warn(f"other servers will not stop on the source's stop token {named(token)}")
    ordinary = {token for case in facts.texts if not case.add_special for token in case.ids[0]}
    for token in sorted(tokenizer.stop_ids & ordinary - set(facts.stop_ids)):
        findings.fail(f"the artifact stops on the ordinary token {named(token)}")


def _compare_chats(tokenizer: Tokenizer, facts: TokenizerFacts, findings: Findings) -> None:
    if facts.template and not tokenizer.chat_template:
        findings.fail("the source's chat template is lost")
        return
    for case in facts.chats:
        prompt = render_chat(tokenizer, case.messages, variables=_FIXED_DATE)
        if prompt != case.prompt:
            findings.fail(f"a chat renders as {prompt[:300]!a}, not as {case.prompt[:300]!a}")
            return
        ids, as_text = (
            tokenizer.encode(prompt, add_special=False),
            TextCase(text=prompt, ids=case.ids),
        )
        if ids not in case.ids and not _lacks_only_the_mark(tokenizer, facts, as_text):
            findings.fail(f"a chat's ids differ: {_difference(prompt, case.ids[0], ids)}")
            return


def _check_alone(tokenizer: Tokenizer, findings: Findings) -> None:
    """Checks what can be told without a source: a round trip, BOS, and the end of a turn."""
    text = prompts.COMMON_TEXTS[0]
    back = tokenizer.decode(tokenizer.encode(text, add_special=False))
    if back.strip().lower() != text.lower():
        findings.fail(f"{text!a} comes back from the tokenizer as {back!a}")
    ids = tokenizer.encode(text, add_special=True)
    if len(ids) > 1 and ids[0] == ids[1]:
        findings.fail(f"BOS is doubled: {text!a} is {ids[:_SHOWN_IDS]}")
    if not tokenizer.chat_template:
        findings.warn("it has no chat template, so it serves completions only")
        return
    marker = "Marker"
    chat = [*prompts.CHATS[0], {"role": "assistant", "content": marker}]
    _, found, tail = render_chat(tokenizer, [*chat, *prompts.CHATS[0]]).partition(marker)
    # gpt-oss writes its stop token only after the last reply, and some others only after earlier.
    ended = render_chat(tokenizer, chat, variables={"add_generation_prompt": False})
    tail += ended.partition(marker)[2]
    ids = tokenizer.encode(tail, add_special=False)
    if found and tokenizer.stop_ids.isdisjoint(ids):
        # A template in plain words leaves it to the model to end with its EOS.
        report = (
            findings.fail if "<" in tail or any(map(tokenizer.is_special, ids)) else findings.warn
        )
        report(f"no stop token ends a turn, so replies would run on: {tail[:80]!a} is {ids[:12]}")
