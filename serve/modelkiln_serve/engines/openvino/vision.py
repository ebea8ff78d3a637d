"""Runs vision chat through GenAI's continuous batching, which takes such prompts only as text."""

from typing import Any

import numpy as np
import openvino

from modelkiln_serve.common.documents import read_json
from modelkiln_serve.engines.base import Failure, Image, ImagePrompt, RefusedError, Sampling, Token
from modelkiln_serve.engines.control_tokens import CUT
from modelkiln_serve.engines.openvino.batching import BatchingEngine
from modelkiln_serve.engines.openvino.generation import generation_config
from modelkiln_serve.engines.openvino.image_tokens import image_counter
from modelkiln_serve.engines.pixels import blank_image, rgb_bytes
from modelkiln_serve.model.spec import ModelSpec

_TAG = "<ov_genai_"
# GenAI would put image data wherever it meets these tokens, even if there is none left.
_RESERVED = (
    *("image_token_index", "image_token_id", "video_token_index", "video_token_id"),
    *("vision_start_token_id", "boi_token_index"),
)
# GenAI writes a newline after these models' images, and so do their templates.
_ADDS_NEWLINE = ("llava", "llava_next")
_TRIAL_REQUEST = 2**62


class _TextPrompt(list[int]):
    """Token ids that carry the text and images which GenAI is really given.

    The list is as long as the prompt that GenAI will make of them.
    """

    text: str
    images: list[Image]


class VisionEngine(BatchingEngine):
    """The batching engine for a vision model. It gives GenAI text and images in place of ids."""

    steps_to_count_images = True

    def __init__(self, spec: ModelSpec, threads: int | None) -> None:
        super().__init__(spec, threads)
        config = read_json(spec.path / "config.json")
        self._model_type: str = config.get("model_type", "")
        self._reserved = {config[key] for key in _RESERVED if isinstance(config.get(key), int)}
        self._count = image_counter(spec.path, self._model_type, self.measure_image)
        self._has_encoded = False

    def image_prompt_ids(self, prompt: ImagePrompt) -> list[int]:
        # GenAI tokenizes the text itself, so only a character can keep a token's halves apart.
        first, *others = (text.replace(CUT, "\N{WORD JOINER}") for text in prompt.texts)
        ids = _TextPrompt(self.tokenizer.start_ids(first) + self._text_ids(first))
        ids.text, ids.images = self._without_start(first), prompt.images
        for index, (image, text) in enumerate(zip(prompt.images, others, strict=True)):
            ids += [-1] * self._count(image.width, image.height)
            if self._model_type in _ADDS_NEWLINE:
                text = text.removeprefix("\n")
                # The image's count has that newline, which can merge with the text after it.
                ids[-1:] = self._text_ids("\n" + text)
            else:
                ids += self._text_ids(text)
            ids.text += f"{_TAG}image_{index}>{text}"
        return ids

    def continued(self, prompt: list[int], tokens: list[int]) -> list[int]:
        longer = super().continued(prompt, tokens)
        if isinstance(longer, _TextPrompt):
            longer.text += b"".join(map(self.tokenizer.piece, tokens)).decode(errors="replace")
        return longer

    def has_room(self) -> bool:
        # `start` encodes images at once. One request's worth a step keeps the other replies going.
        return not self._has_encoded and super().has_room()

    def _add_request(
        self, sequence: int, prompt: list[int], sampling: Sampling, max_tokens: int
    ) -> None:
        if not isinstance(prompt, _TextPrompt):
            prompt = self._as_text(prompt)
        config = generation_config(sampling, max_tokens, self.stop_ids)
        self._handles[sequence] = self._add(sequence, prompt.text, prompt.images, config)
        self._has_encoded = bool(prompt.images)

    def step(self) -> list[Token | Failure]:
        self._has_encoded = False
        return super().step()

    def measure_image(self, width: int, height: int) -> int:
        """Counts the tokens of an image of this size, by submitting a blank one.

        GenAI reports a prompt's length once its request is over, so the request is cancelled at
        once.
        """
        config = generation_config(Sampling(temperature=0), 1, self.stop_ids)
        handle = self._add(_TRIAL_REQUEST, f"{_TAG}image_0>", [blank_image(width, height)], config)
        handle.cancel()
        self._pipeline.step()
        count: int = handle.get_perf_metrics().get_num_input_tokens()
        return count - len(self.tokenizer.start_ids(""))

    def _add(self, request: int, text: str, images: list[Image], config: Any) -> Any:
        arrays = (
            np.frombuffer(rgb_bytes(one), np.uint8).reshape(1, one.height, one.width, 3)
            for one in images
        )
        tensors = [openvino.Tensor(array.copy()) for array in arrays]
        try:
            return self._pipeline.add_request(request, text, tensors, config)
        except RuntimeError as error:
            reason = str(error).strip().splitlines()[-1][:300]
            raise RefusedError(f"OpenVINO GenAI cannot read this prompt: {reason}") from error

    def _text_ids(self, text: str) -> list[int]:
        ids = self.tokenizer.encode(text, add_special=False) if text else []
        reserved = self._reserved.intersection(ids)
        if reserved or _TAG in text:
            found = self.tokenizer.decode([min(reserved)]) if reserved else _TAG
            raise RefusedError(f"The text holds {found}, which this model reserves for images.")
        return ids

    def _without_start(self, text: str) -> str:
        """Removes the template's BOS from a text, if GenAI's tokenizer will add one itself."""
        bos = self.tokenizer.chat_format.special_tokens.get("bos_token", "")
        return text.removeprefix(bos) if self.tokenizer.start_ids("") else text

    def _as_text(self, ids: list[int]) -> _TextPrompt:
        """Decodes a prompt of ids to text, and refuses it unless that encodes to the same ids."""
        prompt = _TextPrompt(ids)
        prompt.text, prompt.images = self._without_start(self.tokenizer.decode(ids)), []
        if self.tokenizer.start_ids("") + self._text_ids(prompt.text) != ids:
            raise RefusedError(
                "OpenVINO GenAI takes a vision model's prompt as text, and no text gives exactly "
                "these tokens. Send the prompt as text, or use /v1/chat/completions.",
                "prompt",
            )
        return prompt
