"""The work that every contender gets, and a client light enough to share their cores."""

import asyncio
import json
import random
import statistics
import time
from dataclasses import dataclass
from typing import Any

REPLY_TOKENS = 64
_WORDS = (
    "river stone market winter garden letter engine forest bridge candle harbor music window "
    "doctor valley paper summer ladder island mirror basket castle farmer copper signal"
)

Chat = list[dict[str, str]]


@dataclass(frozen=True)
class Result:
    tokens_per_second: float
    first_token_seconds: float | None = None


def fresh_chat(source: random.Random) -> Chat:
    """About 40 tokens, of which only the first three are like another chat's."""
    words = source.choices(_WORDS.split(), k=20)
    return [
        {"role": "system", "content": " ".join(words[:4])},
        {"role": "user", "content": f"Write a long story about {' '.join(words[4:])}."},
    ]


def run_clients(port: int, chats: list[list[Chat]], sampling: dict[str, Any]) -> Result:
    """Each client streams the replies to its own list of chats, one after another."""

    async def client(own: list[Chat]) -> list[tuple[float, bytes]]:
        return [await stream(port, chat, sampling) for chat in own]

    async def everyone() -> list[list[tuple[float, bytes]]]:
        return await asyncio.gather(*map(client, chats))

    started = time.perf_counter()
    replies = [reply for own in asyncio.run(everyone()) for reply in own]
    seconds = time.perf_counter() - started
    # Replies are parsed once the clock has stopped, so that more chunks cost a server nothing.
    tokens = sum(usage(data)["completion_tokens"] for _, data in replies)
    return Result(tokens / seconds, statistics.median(wait for wait, _ in replies))


async def stream(port: int, chat: Chat, sampling: dict[str, Any]) -> tuple[float, bytes]:
    """Returns the seconds until the first token, and the whole response."""
    request = {"model": "bench", "messages": chat, "max_tokens": REPLY_TOKENS, "ignore_eos": True}
    request |= {"stream": True, "stream_options": {"include_usage": True}, **sampling}
    body = json.dumps(request).encode()
    head = (
        "POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    started = time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(head.encode() + body)
        # Both servers send the role, with no text, before the first token.
        data = await reader.readuntil(b'"delta":{"content":')
        wait = time.perf_counter() - started
        return wait, data + await reader.readuntil(b"data: [DONE]")
    except asyncio.IncompleteReadError as error:
        raise RuntimeError(f"a stream broke off with {error.partial[-500:]!r}") from error
    finally:
        writer.close()


def usage(data: bytes, reply_tokens: int = REPLY_TOKENS) -> Any:
    """Reads a streamed response's usage, and checks the length of its reply."""
    last = [line for line in data.splitlines() if line.startswith(b"data: {")][-1]
    counts = json.loads(last.removeprefix(b"data: "))["usage"]
    if (count := counts["completion_tokens"]) != reply_tokens:
        raise RuntimeError(f"a reply has {count} tokens instead of {reply_tokens}")
    return counts
