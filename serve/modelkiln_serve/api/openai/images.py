"""Gets a chat's images: from data URLs, and from the hosts that the operator has listed."""

import asyncio
import base64
from urllib.parse import urlsplit

from modelkiln_serve.api.errors import quoted
from modelkiln_serve.api.openai.requests import ChatRequest
from modelkiln_serve.api.options import ServerOptions
from modelkiln_serve.engines.base import Image, RefusedError
from modelkiln_serve.model.settings import Task

MAX_REDIRECTS = 3
_DEFAULT_PORTS = {"http": 80, "https": 443}


async def load_images(
    request: ChatRequest, task: Task, options: ServerOptions
) -> list[Image] | None:
    """Loads a chat's images, or returns None for a model that takes only text.

    An image that cannot be shown is refused if the user has just sent it. In the history, the
    request gets a note in its place. Of too many images, the newest are shown.
    """
    new_message_index, is_vision = request.new_message_index, task == "vision"
    found = [
        (part, part.image_url.url, index == new_message_index)
        for index, message in enumerate(request.messages)
        for part in message.content or []
        if part.image_url
    ]
    new, room = sum(is_new for *_, is_new in found), options.max_images if is_vision else 0
    if new and not is_vision:
        message = f"The model {request.model} takes only text, not images."
        raise RefusedError(message, "messages", "images_not_supported")
    if new > room:
        message = f"The last message holds {new} images, over the limit of {room}"
        raise RefusedError(f"{message} (serve.max_images).", "messages", "too_many_images")
    images: list[Image] = []
    for number, (part, url, is_new) in enumerate(found, 1):
        if number <= len(found) - room:
            part.replace_with_note(
                "Only later ones fit." if is_vision else "You can read only text."
            )
            continue
        try:
            images.append(await _load(url, f"Image {number}", images, options))
        except RefusedError as error:
            if is_new:
                raise
            part.replace_with_note(str(error))
    return images if is_vision else None


async def _load(url: str, what: str, earlier: list[Image], options: ServerOptions) -> Image:
    # A server of text models never loads Pillow.
    from modelkiln_serve.engines.pixels import read_image

    if url[:5].lower() == "data:":
        data = await asyncio.to_thread(_data_url, url, what)
    else:
        room = options.max_body - sum(len(image.data) for image in earlier)
        data = await _download(url, what, room, options)
    return await asyncio.to_thread(read_image, data, options.max_image_pixels, what)


def _data_url(url: str, what: str) -> bytes:
    head, _, payload = url.partition(",")
    if not head.lower().endswith(";base64"):
        raise _refuse(f"{what} must have the form data:image/png;base64,DATA.")
    try:
        return base64.b64decode(payload.encode().translate(None, b" \t\r\n"), validate=True)
    except ValueError as error:
        raise _refuse(f"{what} is not valid base64: {error}.") from error


async def _download(url: str, what: str, room: int, options: ServerOptions) -> bytes:
    """Fetches an image of at most `room` bytes. Its host, and each redirect's, must be listed."""
    if not options.image_hosts:
        raise _refuse(
            f"{what} is not a data URL, and this server fetches no others. Send it as "
            "data:image/png;base64,DATA, or list its host in serve.image_hosts."
        )
    import httpx

    try:
        # A compressed body could unpack to any size; the environment could add credentials.
        client = httpx.AsyncClient(
            headers={"Accept-Encoding": "identity"}, timeout=None, trust_env=False
        )
        async with asyncio.timeout(options.image_timeout), client:
            target = httpx.URL(url)
            for _ in range(MAX_REDIRECTS + 1):
                # Checked as httpx has parsed it, so that the check and the request cannot differ.
                _require_listed(target.scheme, target.host, target.port, what, options)
                async with client.stream("GET", target) as response:
                    if response.next_request:
                        target = response.next_request.url
                        continue
                    if response.status_code != 200:
                        raise _refuse(f"{what}: its host answered {response.status_code}.")
                    data = bytearray()
                    async for chunk in response.aiter_raw():
                        data += chunk
                        if len(data) > room:
                            limit = f"{options.max_body} bytes (serve.max_body)"
                            raise _refuse(f"{what} takes the images over the limit of {limit}.")
                    return bytes(data)
    except TimeoutError:
        limit = f"{options.image_timeout:g} s (serve.image_timeout)"
        raise _refuse(f"{what} did not arrive within {limit}.") from None
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise _refuse(f"{what} cannot be fetched: {str(error)[:200]}.") from error
    raise _refuse(f"{what} is redirected more than {MAX_REDIRECTS} times.")


def _require_listed(
    scheme: str, host: str, port: int | None, what: str, options: ServerOptions
) -> None:
    if scheme not in _DEFAULT_PORTS:
        raise _refuse(f"{what} must be a data, http or https URL.")
    # A host that is listed without a port stands for the scheme's own port only.
    usual = _DEFAULT_PORTS[scheme]
    listed = (urlsplit(f"//{entry}") for entry in options.image_hosts)
    if not any((one.hostname, one.port or usual) == (host, port or usual) for one in listed):
        where = quoted(f"{host}:{port}" if port else host)
        raise _refuse(f"{what} is on {where}, which is not in serve.image_hosts.")


def _refuse(message: str) -> RefusedError:
    return RefusedError(message, "messages", "invalid_image_url")
