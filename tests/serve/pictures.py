"""Images for requests, drawn on the spot."""

import base64
import io

from PIL import Image, ImageDraw


def disc(colour, size=(112, 84), ground="white", mode="RGB"):
    picture = Image.new(mode, size, ground)
    ImageDraw.Draw(picture).circle((size[0] / 2, size[1] / 2), 0.45 * min(size), colour)
    return picture


def file_of(picture, format="PNG", **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def part(item):
    """A text, a picture or a file's bytes, as a content part."""
    if isinstance(item, dict):
        return item
    if isinstance(item, str):
        return {"type": "text", "text": item}
    data = item if isinstance(item, bytes) else file_of(item)
    return linked(f"data:image/png;base64,{base64.b64encode(data).decode()}")


def linked(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def showing(*items):
    return [{"role": "user", "content": [part(item) for item in items]}]
