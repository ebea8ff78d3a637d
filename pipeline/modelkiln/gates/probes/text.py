"""Sends the smoke requests of a model that generates text, and checks each answer."""

import math
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from modelkiln.common.findings import Findings
from modelkiln.gates.probes.client import (
    ProbeError,
    ProbeReply,
    Prompt,
    Sample,
    Server,
    StatusError,
)
from modelkiln.gates.probes.expectations import (
    Expectations,
    check_overlong_prompt,
    check_wrong_name,
    first_answer,
)
from modelkiln.source.prompts import PLAIN_PROMPT, SHORT_QUESTION
from modelkiln_serve.chat.reasoning import THINK_END, THINK_START

_QUESTIONS = [
    "Count to ten.",
    "Describe a river in a few words.",
    "Write a Python function that adds two numbers.",
    "List three kinds of fruit, and say which one of them is red.",
]
_LONG_QUESTION = "Tell me a long story about a lighthouse."
_SHORT_REPLY = 12
# Well past the 16 tokens at which some servers cut a reply, and short of a whole context.
_ENOUGH_CHARACTERS = 416
_REPEATS = 3
_ENDING_TOKENS = 96
_BATCH_ATTEMPTS = 3
_SAME_START = 12
_LOGPROB_NOISE, _SURE = 0.7, math.log(0.8)


def _parts_without_cause(alone: ProbeReply, batched: ProbeReply) -> bool:
    """Tells whether a batched reply differs from the single one by more than rounding explains.

    Rounding differs in a batch, and can flip a close call. It cannot flip a confident one.
    """
    if not alone.tokens or not batched.tokens:
        return not batched.text.startswith(alone.text[:_SAME_START])
    for (one, logprob), (other, other_logprob) in zip(alone.tokens, batched.tokens, strict=False):
        if abs(logprob - other_logprob) > _LOGPROB_NOISE:
            return True
        if one != other:
            return max(logprob, other_logprob) > _SURE
    return False


class TextProbes:
    """The smoke requests for one text model. `run` sends them all."""

    def __init__(self, server: Server, expected: Expectations, findings: Findings) -> None:
        self.server, self.expected, self.findings = server, expected, findings
        self.name, self.chat = expected.names[0], expected.task != "completion"
        self.samples: list[Sample] = []

    def run(self) -> None:
        for name in self.expected.names:
            first_answer(self.server, name, partial(self._first_request, name))
        self._check_without_max_tokens()
        self._check_streamed_and_repeated()
        self._check_batching()
        self._check_end_of_turn()
        check_overlong_prompt(
            self.expected,
            lambda text: self.server.ask(self.name, self._prompt(text), max_tokens=2).text,
            self.findings,
        )
        check_wrong_name(self.expected, self._first_request, self.findings)
        self._ask(self._prompt(_QUESTIONS[0]), "a request after the refused ones", max_tokens=2)
        self.findings.summary = (
            f"answered as {self.expected.own_name}: alone, streamed, repeated and "
            f"{len(_QUESTIONS)} at once"
        )

    def _prompt(self, text: str) -> Prompt:
        return [{"role": "user", "content": text}] if self.chat else text

    def _checked(self, reply: ProbeReply, what: str) -> ProbeReply:
        # A reply's first tokens can hold no text, as when they open a block of reasoning.
        accounted = reply.finish_reason == "stop" or reply.count("completion_tokens") > 0
        if not reply.text and not (accounted and reply.finish_reason and reply.usage):
            raise ProbeError(
                f"{what} got an empty success (finish_reason {reply.finish_reason}, usage "
                f"{reply.usage})"
            )
        if not reply.hung_up and reply.finish_reason not in ("stop", "length"):
            self.findings.fail(f"{what} ended with finish_reason {reply.finish_reason}")
        if not reply.hung_up and not reply.count("prompt_tokens"):
            self.findings.fail(f"{what} came without usage")
        return reply

    def _ask(
        self, prompt: Prompt, what: str, max_tokens: int = _SHORT_REPLY, **settings: Any
    ) -> ProbeReply:
        reply = self._checked(
            self.server.ask(self.name, prompt, max_tokens=max_tokens, **settings), what
        )
        if reply.count("completion_tokens") > max_tokens:
            self.findings.fail(f"{what} went past its max_tokens")
        return reply

    def _first_request(self, name: str) -> None:
        try:
            self.server.ask(name, self._prompt(_QUESTIONS[0]), max_tokens=1)
        except StatusError as error:
            if not (self.chat and self.expected.may_lack_template and "template" in str(error)):
                raise
            self.chat = False
            self._first_request(name)

    def _check_without_max_tokens(self) -> None:
        turn, what = self.expected.turn, "a request without max_tokens"
        for question in (SHORT_QUESTION if self.chat else PLAIN_PROMPT, _LONG_QUESTION):
            prompt = self._prompt(question)
            reply = self._checked(self.server.stream(self.name, prompt, _ENOUGH_CHARACTERS), what)
            self.samples.append(reply.as_sample(question))
            said = (
                turn.reply.replace(THINK_START, "").replace(THINK_END, "").strip() if turn else ""
            )
            if question != _LONG_QUESTION and len(said) > 1 and not reply.text:
                self.findings.fail(f"it says nothing where the source says {said!a}")
            if not reply.hung_up:
                self._check_not_cut(prompt, reply)

    def _check_not_cut(self, prompt: Prompt, reply: ProbeReply) -> None:
        """Fails a reply without `max_tokens` that the server cut although there was room."""
        made, context = reply.count("completion_tokens"), self.expected.context
        full = context is not None and reply.count("prompt_tokens") + made >= context - 1
        if full or made == self.expected.max_tokens:
            return
        cut = reply.finish_reason == "length"
        if not cut and not self.expected.bundled and reply.text:
            # A server that cuts a reply and calls it `stop` goes on when it is given a limit.
            longer = self._ask(prompt, "a request with max_tokens", max(made, 16) + 24).text
            cut = longer.startswith(reply.text) and len(longer) > len(reply.text) + 16
        if cut:
            self.findings.fail(
                f"a reply without max_tokens was cut at {made or 'a few'} tokens, with "
                f"finish_reason {reply.finish_reason}"
            )

    def _check_streamed_and_repeated(self) -> None:
        prompt = self._prompt(_QUESTIONS[1])
        texts = [self._ask(prompt, "a repeated request").text for _ in range(_REPEATS)]
        streamed = self.server.stream(self.name, prompt, max_tokens=_SHORT_REPLY)
        texts.append(self._checked(streamed, "a stream").text)
        # A cached prefix changes the rounding, so greedy replies may differ. None may be empty.
        if any(texts) and not all(texts):
            self.findings.fail(f"the same request is sometimes answered and sometimes not: {texts}")
        self.findings.figures["repeats_identical"] = len(set(texts)) == 1

    def _batched_steps(self) -> float:
        """Counts the decode steps that held more than one sequence, from the server's metrics."""
        text = response.text if (response := self.server.get("/metrics")) else ""
        steps = re.findall(r"^modelkiln_batch_size_count\S* (\S+)", text, re.MULTILINE)
        alone = re.findall(
            r'^modelkiln_batch_size_bucket\S*le="1(?:\.0)?"\S* (\S+)', text, re.MULTILINE
        )
        return sum(map(float, steps)) - sum(map(float, alone))

    def _check_batching(self) -> None:
        """Checks that concurrent requests share decode steps, and are answered as when alone."""
        prompts = list(map(self._prompt, _QUESTIONS))
        scored: dict[str, Any] = {}
        if self.expected.batches:
            scored = {"logprobs": True if self.chat else 0}
        alone = [self._ask(prompt, "a single request", **scored) for prompt in prompts]
        # A fast model can finish one reply before the next request arrives, so they get longer.
        for attempt in range(_BATCH_ATTEMPTS):
            limits = [_SHORT_REPLY * 4**attempt] * len(prompts)
            settings = scored | ({"ignore_eos": True} if attempt else {})
            with ThreadPoolExecutor(len(prompts)) as pool:
                jobs = [
                    pool.submit(self.server.ask, self.name, prompt, max_tokens=limit, **settings)
                    for prompt, limit in zip(prompts, limits, strict=True)
                ]
                together = [self._checked(job.result(), "a request in a batch") for job in jobs]
            if not self.expected.batches or self._batched_steps():
                break
        else:
            self.findings.fail("concurrent requests never shared a decode step")
        if self.expected.batches:
            self.findings.figures["batched_steps"] = int(self._batched_steps())
        pairs = list(zip(alone, together, strict=True))
        # Without logprobs, a close call cannot be told from a fault in any one pair.
        allowed = 1 if scored else len(pairs) - 1
        swapped = any(
            one.count("prompt_tokens") != many.count("prompt_tokens") for one, many in pairs
        )
        if swapped or sum(_parts_without_cause(*pair) for pair in pairs) > allowed:
            shown = [(one.text, many.text[:40]) for one, many in pairs]
            self.findings.fail(
                "replies in a batch are not those given alone; serve.parallel: 1 avoids batches. "
                f"Alone and together: {shown!a}"
            )

    def _check_end_of_turn(self) -> None:
        turn = self.expected.turn
        if not turn or not turn.ends:
            return
        # Token ids put the model exactly where its source ended; other servers may not take them.
        exact = turn.prompt_ids + turn.reply_ids
        prompt = exact if self.expected.bundled else turn.messages or PLAIN_PROMPT
        reply = self._ask(prompt, "the end of a turn", _ENDING_TOKENS)
        if reply.finish_reason != "stop":
            self.findings.fail(
                f"the source ends its turn after {turn.reply!a}, and the artifact runs on: "
                f"{reply.text[:120]!a}"
            )
