"""A job: the source's answers to the user's cases, rendered and parsed as the server does it."""

import base64
import io
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoProcessor, GenerationConfig

from modelkiln.cases.model import Answer, Case
from modelkiln.source.describe_tokenizer import load_tokenizer
from modelkiln.source.encoder_outputs import SourceEncoder
from modelkiln.source.precision import compute_quickly
from modelkiln.source.reference import ModelInfo
from modelkiln.source.weights import load_model
from modelkiln.stages.children import report_progress
from modelkiln_serve.api.openai.requests import ChatRequest
from modelkiln_serve.api.openai.translate import from_chat
from modelkiln_serve.chat.images import IMAGE_MARK, placeholder_of
from modelkiln_serve.chat.reply import Expectation, ReplyParser
from modelkiln_serve.common.documents import read_optional_json
from modelkiln_serve.engines.base import ChatFormat, Image, ImagePrompt, RefusedError
from modelkiln_serve.model.files import sampling_defaults
from modelkiln_serve.model.settings import Serving

_SECONDS = 300


def _scores(encoder: SourceEncoder, info: ModelInfo, case: Case, _: float) -> Answer:
    if info.task == "rerank":
        return Answer(scores=encoder.score(case.prompt or "", case.documents).tolist())
    vectors = encoder.embed([case.prompt or "", *case.documents])
    return Answer(scores=torch.cosine_similarity(vectors[:1], vectors[1:]).tolist())


class _Decoder:
    def __init__(
        self, model: Any, tokenizer: Any, info: ModelInfo, folder: Path, trusted: bool
    ) -> None:
        self.model, self.tokenizer, self.info = model, tokenizer, info
        self.load_processor = partial(
            AutoProcessor.from_pretrained, folder, trust_remote_code=trusted
        )
        self.sampling = sampling_defaults(read_optional_json(folder / "generation_config.json"))
        model.generation_config = GenerationConfig()

    def answer(self, case: Case, seconds: float) -> Answer | None:
        """None if the time ran out."""
        inputs, expected = self._inputs(case)
        length, stops = inputs["input_ids"].shape[1], self.info.tokenizer.stop_ids
        if (most := min(case.max_tokens, self.info.shape.max_context - length)) < 1:
            raise RefusedError("The prompt is longer than the source's context.")
        ids = self.model.generate(
            **{key: value for key, value in inputs.items() if key != "token_type_ids"},
            max_new_tokens=most,
            max_time=seconds,
            eos_token_id=stops or None,
            pad_token_id=0,
            repetition_penalty=self.sampling.get("repetition_penalty", 1.0),
        )[0, length:].tolist()
        if (cut := ids[-1] not in stops) and len(ids) < most:
            return None
        specials = (i for i, t in self.tokenizer.added_tokens_decoder.items() if t.special)
        hidden = {i for i in specials if self.tokenizer.decode([i]) not in expected.markers}
        text = self.tokenizer.decode([i for i in ids if i not in hidden and i not in stops])
        parsed = ReplyParser(expected).feed(text, last=True)
        calls = [{"name": call.name, "arguments": call.arguments} for call in parsed.calls]
        return Answer(text=parsed.content, calls=calls, cut=cut)

    def _inputs(self, case: Case) -> tuple[Any, Expectation]:
        tokenizer, template = self.tokenizer, self.info.tokenizer.template
        if self.info.task == "completion":
            return tokenizer(case.prompt, return_tensors="pt"), Expectation()
        named = tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else {}
        chat_format = ChatFormat(template, named.get("tool_use"), tokenizer.special_tokens_map)
        request = ChatRequest.model_validate(case.request("source", "chat"))
        parts = (part for message in request.messages for part in message.content or [])
        urls = [part.image_url.url for part in parts if part.image_url]
        images = [Image(base64.b64decode(url.partition(",")[2]), 0, 0) for url in urls]
        seen = images if self.info.task == "vision" else None
        asked = from_chat(request, Serving(context=1, parallel=1), chat_format, seen)
        expected = asked.expected
        prompt, options = asked.prompts[0], {"add_special_tokens": False, "return_tensors": "pt"}
        if not isinstance(prompt, ImagePrompt):
            return tokenizer(prompt, **options), expected
        if not images:
            return tokenizer(prompt.texts[0], **options), expected
        from PIL import Image as Pillow
        from PIL import ImageOps

        processor = self.load_processor()
        mark = placeholder_of(template or "")
        text = (processor.image_token if mark == IMAGE_MARK else mark).join(prompt.texts)
        opened = (ImageOps.exif_transpose(Pillow.open(io.BytesIO(i.data))) for i in images)
        pictures = [picture.convert("RGB") for picture in opened]
        return processor(text=text, images=pictures, **options), expected


@torch.inference_mode()  # type: ignore[untyped-decorator]
def answer(folder: Path, cases: list[Case], info: ModelInfo, trusted: bool) -> dict[str, Answer]:
    """By id, for as many as a bounded time allows."""
    ask: Callable[[Case, float], Answer | None]
    if info.task_config.is_encoder:
        ask = partial(_scores, SourceEncoder(folder, info, trusted), info)
    else:
        tokenizer, model = (
            load_tokenizer(folder, trusted),
            compute_quickly(load_model(folder, trusted)),
        )
        ask = _Decoder(model, tokenizer, info, folder, trusted).answer
    answers, deadline = {}, time.monotonic() + _SECONDS
    for done, case in enumerate(cases, 1):
        try:
            found = ask(case, deadline - time.monotonic())
        except RefusedError as error:
            found = Answer(refusal=str(error))
        if found:
            answers[case.id] = found
        report_progress(done, len(cases))
        if time.monotonic() > deadline:
            break
    return answers
