"""Streams from 8 clients for a while, and counts the replies by version.

Usage: python clients.py SECONDS [URL]
"""

import json
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx

URL = sys.argv[2] if len(sys.argv) > 2 else "http://127.0.0.1:8000"
CHAT = [{"role": "user", "content": "How long is the refund window?"}]
END = time.monotonic() + float(sys.argv[1])


def client(_: int) -> Counter[str]:
    seen: Counter[str] = Counter()
    body = {"model": "acme/bot", "messages": CHAT, "stream": True, "max_tokens": 64}
    while time.monotonic() < END:
        try:
            response = httpx.post(f"{URL}/v1/chat/completions", json=body, timeout=60)
            last = json.loads(response.text.split("data: ")[-2])
            seen[
                last["system_fingerprint"] if last["choices"][0]["finish_reason"] else "failed"
            ] += 1
        except (httpx.HTTPError, LookupError):
            seen["failed"] += 1
    return seen


with ThreadPoolExecutor(8) as pool:
    total = sum(pool.map(client, range(8)), Counter())
print(f"{total.pop('failed', 0)} failed; replies by version: {dict(total)}")
