"""Measures a server's tokens per second, as a client sees them."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count, cycle, islice

import psutil

from modelkiln.common.findings import Findings
from modelkiln.gates.probes.client import Server
from modelkiln.gates.probes.expectations import Expectations
from modelkiln_serve.common.cores import usable_cores
from modelkiln_serve.model.task import TASKS

_DECODED, _DECODED_IN_A_BATCH, _PREFILLED, _MOST_AT_ONCE = 32, 16, 256, 8
_TRIES, _QUICK_SECONDS = 3, 0.3
_WORDS = ("the", "of", "and", "to", "in", "is", "it", "on", "as", "we", "by")
# The worst case: a vocabulary in which each letter is a token.
_TOKENS_A_WORD, _RESERVED_TOKENS = 4, 24
# The system counts CPU time in ticks, so a short measurement can be off by a few of them.
_BUSY_SHARE, _TICK_SLACK_SECONDS = 0.15, 0.03


def _best_rate(work: Callable[[], int], least: float = 0) -> float:
    """Returns the best rate of up to _TRIES runs of `work`, which returns its token count.

    It tries again after a run that was too short to trust, or slower than `least`.
    """
    rates = []
    for _ in range(_TRIES):
        start = time.perf_counter()
        rates.append(work() / (seconds := time.perf_counter() - start))
        if seconds > _QUICK_SECONDS and max(rates) >= least:
            break
    return round(max(rates), 1)


class LoadMeter:
    """Tells whether other programs took cores that the bundled server would have used."""

    def __init__(self) -> None:
        me = psutil.Process()
        self._cpus = me.cpu_affinity() if hasattr(me, "cpu_affinity") else None
        self._ours = [me]
        for child in me.children(recursive=True):
            with suppress(psutil.Error):
                if "modelkiln_serve" in " ".join(child.cmdline()):
                    self._ours.append(child)
        self._start, self._available_at_start = time.monotonic(), self._available_cpu_seconds()

    def _available_cpu_seconds(self) -> float:
        """Returns the CPU time that we could have had: what we used, plus our cores' idle time."""
        cpus = enumerate(psutil.cpu_times(percpu=True))
        allowed = [times for index, times in cpus if not self._cpus or index in self._cpus]
        seconds = sum(times.idle + getattr(times, "iowait", 0) for times in allowed)
        for process in self._ours:
            with suppress(psutil.Error):
                seconds += sum(process.cpu_times()[:2])
        return float(seconds)

    def was_busy(self) -> bool:
        had, wall = (
            self._available_cpu_seconds() - self._available_at_start,
            time.monotonic() - self._start,
        )
        return had < usable_cores() * (wall * (1 - _BUSY_SHARE) - _TICK_SLACK_SECONDS)


class Speedometer:
    """Measures one model's speed on a running server."""

    def __init__(self, server: Server, expected: Expectations) -> None:
        self._server, self._name, self._task = server, expected.names[0], expected.task
        room = (expected.context or _PREFILLED) - _RESERVED_TOKENS
        self._words, self._numbers = min(_PREFILLED, room // _TOKENS_A_WORD), count(1)

    def single(self, least: float | None, findings: Findings) -> None:
        """Measures the speed of one request, and fails if it is under `least`."""
        is_encoder = TASKS[self._task].is_encoder
        speed = _best_rate(
            lambda: self._encode(1) if is_encoder else self._decode(_DECODED), least or 0
        )
        findings.figures["tokens_per_second"] = speed
        if least and speed < least:
            findings.fail(
                f"it gives {speed:g} tokens a second, under gates.min_tokens_per_second {least:g}; "
                "use fewer bits, a smaller model or a faster device"
            )

    def loaded(self, parallel: int, findings: Findings) -> None:
        """Measures the speed of prefill, and of several requests at once."""
        requests, figures = min(parallel, _MOST_AT_ONCE), findings.figures
        figures["batch_requests"] = requests
        if TASKS[self._task].is_encoder:
            figures["batch_tokens_per_second"] = _best_rate(lambda: self._encode(requests))
            return
        figures["prefill_tokens_per_second"] = _best_rate(self._prefill)
        with ThreadPoolExecutor(requests) as pool:
            lengths = [_DECODED_IN_A_BATCH] * requests
            figures["batch_tokens_per_second"] = _best_rate(
                lambda: sum(pool.map(self._decode, lengths))
            )

    def _text(self, words: int) -> str:
        """Makes a text that starts unlike the last ones, so that no prefix cache can help."""
        first = chr(ord("A") + next(self._numbers) % 26)
        return " ".join([first, *islice(cycle(_WORDS), words)])

    def _decode(self, tokens: int) -> int:
        reply = self._server.ask(self._name, self._text(0), max_tokens=tokens, ignore_eos=True)
        return reply.count("completion_tokens")

    def _prefill(self) -> int:
        reply = self._server.ask(self._name, self._text(self._words), max_tokens=1)
        return reply.count("prompt_tokens")

    def _encode(self, texts: int) -> int:
        inputs = [self._text(self._words) for _ in range(texts)]
        body = {"query": "a", "documents": inputs} if self._task == "rerank" else {"input": inputs}
        route = f"/{TASKS[self._task].routes[0]}"
        with self._server.post(route, {"model": self._name} | body) as response:
            response.read()
            return int(response.json()["usage"]["total_tokens"])
