"""Puts images where a vision model's template wants them, and finds them in what it renders."""

import secrets

from modelkiln_serve.chat.template import Message
from modelkiln_serve.engines.base import Image, ImagePrompt, RefusedError

# Stands for an image inside a message's text. No client can guess it.
IMAGE_MARK = f"<image-{secrets.token_hex(16)}>"

# What templates write for a part of type `image`.
_PLACEHOLDERS = (
    "<|vision_start|><|image_pad|><|vision_end|>",
    "<start_of_image>",
    "<image>",
    "[IMG]",
)


def placeholder_of(template: str, mark: str = IMAGE_MARK) -> str:
    """Returns the text that a template writes for an image, or `mark` if it has no known one.

    A template without one is given plain text, with the mark where the image belongs.
    """
    known = (one for one in _PLACEHOLDERS if one in template)
    return next(known, mark)


def with_typed_parts(message: Message, mark: str) -> Message:
    """Splits a message's content into text parts and image parts.

    Vision templates loop over a message's parts, even if it has only text.
    """
    parts: list[dict[str, str]] = []
    for index, text in enumerate((message["content"] or "").split(mark)):
        if index:
            parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return message | {"content": parts or [{"type": "text", "text": ""}]}


def image_prompt(texts: list[str], placeholder: str, images: list[Image]) -> ImagePrompt:
    """Pairs a rendered chat with its images, and refuses it if their counts differ."""
    if len(texts) - 1 > len(images):
        message = f"The text holds {placeholder}, which this model reserves for images."
        raise RefusedError(message, "messages")
    if len(texts) - 1 < len(images):
        raise RefusedError(
            f"This model's chat template shows {len(texts) - 1} of the {len(images)} images. "
            "Put images in user messages.",
            "messages",
        )
    return ImagePrompt(texts, images)
