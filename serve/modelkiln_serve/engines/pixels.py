"""Decodes image files. Between processes and in queues an image stays in its compressed form."""

import io

import PIL.Image
import PIL.ImageOps

from modelkiln_serve.engines.base import Image, RefusedError

# Pillow's other decoders are little used, and one of them runs Ghostscript.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
# Vision encoders scale the short side up, so a thin line would become an enormous image.
MAX_ASPECT_RATIO = 100


def read_image(data: bytes, max_pixels: int, what: str) -> Image:
    """Validates an image file: first the size in its header, and then that all of it decodes."""
    try:
        picture = PIL.Image.open(io.BytesIO(data), formats=FORMATS)
        width, height = picture.size
        size = f"{what} is {width} x {height} pixels"
        if width * height > max_pixels:
            raise _refuse(f"{size}, over the limit of {max_pixels} (serve.max_image_pixels).")
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            raise _refuse(f"{size}; one side may be at most {MAX_ASPECT_RATIO} times the other.")
        return Image(data, *_upright_rgb(picture).size)
    except RefusedError:
        raise
    except PIL.Image.DecompressionBombError:
        raise _refuse(f"{what} has far more pixels than Pillow decodes; scale it down.") from None
    except PIL.UnidentifiedImageError:
        raise _refuse(f"{what} is not a PNG, JPEG, WebP or GIF file.") from None
    except Exception as error:  # Decoders fail in many ways.
        raise _refuse(f"{what} is damaged: {str(error)[:200]}.") from error


def rgb_bytes(image: Image) -> bytes:
    """Decodes an image to RGB, three bytes a pixel, row by row."""
    return _upright_rgb(PIL.Image.open(io.BytesIO(image.data), formats=FORMATS)).tobytes()


def blank_image(width: int, height: int) -> Image:
    file = io.BytesIO()
    PIL.Image.new("L", (width, height), 128).save(file, "PNG", compress_level=1)
    return Image(file.getvalue(), width, height)


def _upright_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    PIL.ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode.startswith("I;16"):
        # Converting would clip these to white instead of scaling them.
        picture = picture.point(lambda value: value / 257)
    if picture.has_transparency_data:
        # Dropping the alpha channel would turn black ink on a clear ground into plain black.
        white = PIL.Image.new("RGBA", picture.size, "white")
        picture = PIL.Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")


def _refuse(message: str) -> RefusedError:
    return RefusedError(message, "messages", "invalid_image")
