"""A job: has the source answer the user's cases, rendered and parsed as the server does it."""

import base64
import sys
from collections.abc import Sequence
from dataclasses import replace

import torch

from modelkiln.cases.model import Answer, Case
from modelkiln.common.progress import Advance
from modelkiln.source.decoding import GREEDY, Completion, Decoder, open_decoder
from modelkiln.source.describe_tokenizer import load_tokenizer
from modelkiln.source.encoder_outputs import SourceEncoder
from modelkiln.source.reference import ModelInfo
from modelkiln.source.spec import SourceSpec, StandIn
from modelkiln.stages.children import report_progress
from modelkiln_serve.api.openai.requests import ChatRequest
from modelkiln_serve.api.openai.translate import from_chat
from modelkiln_serve.chat.reply import Expectation, ReplyParser
from modelkiln_serve.common.documents import read_optional_json
from modelkiln_serve.engines.base import ChatFormat, ImagePrompt, RefusedError
from modelkiln_serve.engines.control_tokens import CUT, encode_with_cuts, is_control_token
from modelkiln_serve.engines.pixels import read_image
from modelkiln_serve.model.files import sampling_defaults
from modelkiln_serve.model.settings import Serving

_PARALLEL = 8


class CaseAsker:
    """Puts cases to a decoder, with the source's own template and tokenizer."""

    def __init__(self, spec: SourceSpec) -> None:
        self.info = spec.info
        self.tokenizer = tokenizer = load_tokenizer(spec.folder, spec.trust_remote_code)
        named = tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else {}
        added = tokenizer.added_tokens_decoder
        self._specials = {i: token.content for i, token in added.items() if token.special}
        self._format = ChatFormat(
            spec.info.tokenizer.template,
            named.get("tool_use"),
            tokenizer.special_tokens_map,
            frozenset(
                t.content for t in added.values() if is_control_token(t.content, special=t.special)
            ),
        )
        defaults = sampling_defaults(read_optional_json(spec.folder / "generation_config.json"))
        self._sampling = replace(GREEDY, repetition_penalty=defaults.get("repetition_penalty", 1.0))

    def ask(
        self, decoder: Decoder, cases: Sequence[Case], advance: Advance = lambda *_: None
    ) -> list[Answer]:
        made, expectations = [], []
        for case in cases:
            try:
                prompt, expected = self._rendered(case)
                ids = self.ids(prompt) if isinstance(prompt, str) else prompt
                made.append(Completion(ids, case.max_tokens, self._sampling))
            except RefusedError as error:
                made.append(Completion([], 0, refusal=str(error)))
                expected = Expectation()
            expectations.append(expected)
        decoder.complete([each for each in made if not each.refusal], advance=advance)
        return list(map(self._parsed, made, expectations))

    def text(self, case: Case) -> str:
        """Returns the prompt of a case that has no image."""
        prompt, _ = self._rendered(case)
        assert isinstance(prompt, str)
        return prompt

    def ids(self, text: str) -> list[int]:
        def encode(text: str, *, add_special: bool) -> list[int]:
            return list(self.tokenizer.encode(text, add_special_tokens=add_special))

        return encode_with_cuts(encode, text, add_special=self.info.task == "completion")

    def _rendered(self, case: Case) -> tuple[str | ImagePrompt, Expectation]:
        if self.info.task == "completion":
            return case.prompt or "", Expectation()
        request = ChatRequest.model_validate(case.request("source", "chat"))
        parts = (part for message in request.messages for part in message.content or [])
        urls = [part.image_url.url for part in parts if part.image_url]
        files = [base64.b64decode(url.partition(",")[2]) for url in urls]
        images = [read_image(data, sys.maxsize, "An image") for data in files]
        seen = images if self.info.task == "vision" else None
        asked = from_chat(request, Serving(context=1, parallel=1), self._format, seen)
        if not isinstance(prompt := asked.prompts[0], ImagePrompt):
            return str(prompt), asked.expected
        if not prompt.images:
            return prompt.texts[0], asked.expected
        # transformers' processor takes the prompt as one text.
        texts = [text.replace(CUT, "") for text in prompt.texts]
        return replace(prompt, texts=texts), asked.expected

    def _parsed(self, made: Completion, expected: Expectation) -> Answer:
        if made.refusal:
            return Answer(refusal=made.refusal)
        hidden = {i for i, text in self._specials.items() if text not in expected.markers}
        text = self.tokenizer.decode([i for i in made.ids if i not in hidden])
        parsed = ReplyParser(expected).feed(text, last=True)
        calls = [{"name": call.name, "arguments": call.arguments} for call in parsed.calls]
        reasoned = bool(parsed.reasoning.strip())
        return Answer(text=parsed.content, calls=calls, cut=made.stop is None, reasoned=reasoned)


def _scores(encoder: SourceEncoder, info: ModelInfo, case: Case) -> Answer:
    if info.task == "rerank":
        return Answer(scores=encoder.score(case.prompt or "", case.documents).tolist())
    vectors = encoder.embed([case.prompt or "", *case.documents])
    return Answer(scores=torch.cosine_similarity(vectors[:1], vectors[1:]).tolist())


@torch.no_grad()  # type: ignore[untyped-decorator]
def answer(spec: SourceSpec, stand_in: StandIn | None, cases: list[Case]) -> dict[str, Answer]:
    """Has the source answer each case, and returns the answers by `Case.id`."""
    if spec.info.task_config.is_encoder:
        encoder = SourceEncoder(spec)
        return {case.id: _scores(encoder, spec.info, case) for case in cases}
    # The source itself takes one case at a time. In a batch, it would read each prompt one token a
    # step from where the prompts differ.
    decoder = open_decoder(spec, stand_in, None, _PARALLEL if stand_in else 1)
    answers = CaseAsker(spec).ask(decoder, cases, report_progress)
    return {case.id: each for case, each in zip(cases, answers, strict=True)}
