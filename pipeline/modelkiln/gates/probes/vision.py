"""Sends the smoke requests that only a vision model gets."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from PIL import Image, ImageDraw

from modelkiln.common.findings import Findings
from modelkiln.gates.probes.client import ProbeReply, Prompt, Sample, Server, StatusError
from modelkiln.gates.probes.expectations import Expectations

_QUESTION = "What color is this? Answer in one word."
# Models that cut a picture into tiles need far fewer for a wide one.
_WIDTH, _HEIGHT = 448, 112
_ROOM_TO_REASON = 256


def _picture(shape: str, colour: str, background: str) -> dict[str, Any]:
    image, file = Image.new("RGB", (_WIDTH, _HEIGHT), background), io.BytesIO()
    getattr(ImageDraw.Draw(image), shape)((16, 16, _WIDTH - 16, _HEIGHT - 16), fill=colour)
    image.save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _chat(text: str, *pictures: dict[str, Any]) -> Prompt:
    return [{"role": "user", "content": [*pictures, {"type": "text", "text": text}]}]


def probe_vision(server: Server, expected: Expectations, findings: Findings) -> list[Sample]:
    def ask(prompt: Prompt, max_tokens: int = 12) -> ProbeReply:
        return server.ask(expected.names[0], prompt, max_tokens=max_tokens)

    oval, bar = _picture("ellipse", "red", "white"), _picture("rectangle", "blue", "yellow")
    prompts = [_chat(_QUESTION, oval), _chat(_QUESTION, bar), _chat(_QUESTION)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        first, second, blind = pool.map(ask, prompts)
    if first.text == second.text and not first.answer.strip():
        # A model that reasons can open every reply alike.
        first, second = (ask(prompt, _ROOM_TO_REASON) for prompt in prompts[:2])
    samples = []
    for shown, reply in (("a red oval", first), ("a blue bar", second)):
        samples.append(reply.as_sample(f"[{shown}] {_QUESTION}"))
        if not reply.finish_reason or not reply.usage:
            findings.fail(f"a request with an image got an incomplete success: {reply}")
    if first.text == second.text:
        findings.fail(f"the image does not change the output: two pictures give {first.text!a}")
    image_tokens = first.count("prompt_tokens") - blind.count("prompt_tokens")
    findings.figures["image_tokens"] = image_tokens
    if image_tokens < 2:
        findings.fail("an image's tokens are not counted in usage")
    elif expected.bundled and expected.context:
        # Words that fit by themselves, and not with the image.
        room = expected.context - blind.count("prompt_tokens") - image_tokens // 2
        try:
            ask(_chat(_QUESTION + " a" * room, oval))
        except StatusError as error:
            if error.status != 400:
                findings.fail(f"an image that overfills the context must get 400, and {error}")
        else:
            findings.fail("an image that overfills the context must get 400, and got 200")
    findings.summary += "; the image changes the reply"
    return samples
