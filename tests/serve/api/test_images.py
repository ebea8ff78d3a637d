"""How images get in: files, their limits, and URLs against a mock host on loopback."""

import asyncio
import struct
import threading
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image
from pydantic import ValidationError

from modelkiln_serve.api.openai.images import load_images
from modelkiln_serve.api.openai.requests import ChatRequest
from modelkiln_serve.api.options import ServerOptions
from modelkiln_serve.engines.base import RefusedError
from modelkiln_serve.engines.pixels import rgb_bytes
from tests.serve.harness import Server, spec_of, wait_until
from tests.serve.pictures import disc, file_of, linked, showing

pytestmark = pytest.mark.slow

RED = file_of(disc("red"))


def load(*items, **options):
    request = ChatRequest.model_validate({"model": "m", "messages": showing(*items)})
    return asyncio.run(load_images(request, "vision", ServerOptions(**options)))


def pixels(data):
    (image,) = load(data)
    return np.frombuffer(rgb_bytes(image), np.uint8).reshape(image.height, image.width, 3)


def claiming(width, height):
    """A PNG whose header promises pixels that it does not hold."""
    header = b"IHDR" + struct.pack(">II", width, height) + RED[24:29]
    return RED[:12] + header + struct.pack(">I", zlib.crc32(header)) + RED[33:]


@contextmanager
def mock_host():
    """Yields its host:port, and the paths that it was asked for."""
    asked, done = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            path, _, target = self.path.partition("?")
            self.send_response({"/moved": 302, "/loop": 302, "/missing": 404}.get(path, 200))
            self.send_header("Location", target or path)
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(RED if path != "/large" else bytes(200_000))
            if path == "/slow":
                done.wait(60)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}", asked
        finally:
            done.set()
            server.shutdown()


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_each_format_decodes(format):
    centre = pixels(file_of(disc("red"), format))[42, 56]
    assert centre.tolist() == pytest.approx([255, 0, 0], abs=8)


def test_images_are_seen_as_a_viewer_shows_them():
    ink = pixels(file_of(disc("black", ground=(0, 0, 0, 0), mode="RGBA")))
    assert (ink[0, 0].tolist(), ink[42, 56].tolist()) == ([255] * 3, [0] * 3)
    turned = Image.Exif()
    turned[0x0112] = 6
    assert pixels(file_of(disc("red"), "JPEG", exif=turned)).shape == (112, 84, 3)
    assert pixels(file_of(Image.new("I;16", (8, 8), 128 * 257)))[0, 0, 0] == 128


@pytest.mark.parametrize(
    ("items", "words"),
    [
        ([RED, claiming(6000, 6000)], "Image 2 is 6000 x 6000 pixels, over the limit"),
        ([claiming(60_000, 60_000)], "far more pixels"),
        ([claiming(5000, 2)], "at most 100 times"),
        ([RED[:200]], "is damaged"),
        ([b"plain text"], "not a PNG, JPEG, WebP or GIF"),
        ([file_of(disc("red"), "TIFF")], "not a PNG, JPEG, WebP or GIF"),
        ([linked("data:image/png;base64,no!")], "not valid base64"),
        ([linked("data:image/png,raw")], "must have the form"),
        ([RED] * 9, "9 images, over the limit of 8"),
    ],
)
def test_bad_images_are_refused(items, words):
    with pytest.raises(RefusedError, match=words):
        load(*items)


def test_only_listed_hosts_are_asked(tmp_path):
    (tmp_path / "red.png").write_bytes(RED)
    with mock_host() as (listed, _), mock_host() as (other, asked):
        for url, hosts, words in [
            (f"http://{other}/red", [], "fetches no others"),
            (f"http://{other}/red", [listed], "not in serve.image_hosts"),
            (f"http://{other}/red", ["127.0.0.1"], "not in serve.image_hosts"),
            (f"http://{listed}@{other}/red", [listed], "not in serve.image_hosts"),
            (f"http://{listed}/moved?http://{other}/red", [listed], "not in serve.image_hosts"),
            ((tmp_path / "red.png").as_uri(), [listed], "data, http or https"),
        ]:
            with pytest.raises(RefusedError, match=words):
                load(linked(url), image_hosts=hosts)
        assert asked == []
        moved = linked(f"http://{listed}/moved?http://{other}/red")
        assert load(moved, image_hosts=f"{listed},{other}")[0].data == RED


@pytest.mark.parametrize(
    ("path", "limits", "words"),
    [
        ("large", {"max_body": 100_000}, "over the limit of 100000 bytes"),
        ("slow", {"image_timeout": 0.2}, "did not arrive within 0.2 s"),
        ("loop", {}, "redirected more than 3 times"),
        ("missing", {}, "answered 404"),
    ],
)
def test_a_listed_host_is_held_to_limits(path, limits, words):
    with mock_host() as (host, _), pytest.raises(RefusedError, match=words):
        load(linked(f"http://{host}/{path}"), image_hosts=[host], **limits)


@pytest.mark.parametrize("host", ["https://images.test", "*.test", "images.test/path", "a:port"])
def test_a_host_is_listed_by_name_alone(host):
    with pytest.raises(ValidationError):
        ServerOptions(image_hosts=[host])


def test_the_server_answers_a_url_as_it_does_the_same_file(qwen_vl_repository, tmp_path):
    spec = spec_of(qwen_vl_repository, "gguf", "m")
    with mock_host() as (host, asked), Server(tmp_path, [spec], image_hosts=[host]) as server:
        server.wait_ready()
        inline, fetched, damaged = (
            server.http.post(
                "/v3/chat/completions",
                json={"model": "m", "messages": showing(image, "What?"), "max_tokens": 1},
            )
            for image in (RED, linked(f"http://{host}/red"), RED[:200])
        )
    tokens = inline.json()["usage"]["prompt_tokens"]
    assert fetched.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == tokens - 1
    assert asked == ["/red"]
    assert (damaged.status_code, damaged.json()["error"]["code"]) == (400, "invalid_image")


def test_a_hang_up_ends_the_wait_for_an_image(qwen_vl_repository, tmp_path):
    spec = spec_of(qwen_vl_repository, "gguf", "m")
    with (
        mock_host() as (host, asked),
        Server(tmp_path, [spec], image_hosts=[host], image_timeout=600) as server,
    ):
        body = {"model": "m", "messages": showing(linked(f"http://{host}/slow"))}
        with server.wait_ready().send("/v1/chat/completions", body):
            wait_until(lambda: asked, "the image is asked for")
        # The host holds the image back for longer than this.
        wait_until(lambda: " 499 " in server.log, "the request ends", seconds=45)
