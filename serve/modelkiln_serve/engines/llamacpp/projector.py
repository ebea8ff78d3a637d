"""Gives images to a GGUF model, through llama.cpp's mtmd library.

mtmd turns an image into chunks: tiles that the projector encodes, and text that frames them. In a
prompt each token of a tile is a negative number made from the image's digest, so prefix reuse
works as for text, and tells any two images apart.
"""

import ctypes
import hashlib
import os
import weakref
from typing import Any

import llama_cpp
from llama_cpp import mtmd_cpp as mtmd

from modelkiln_serve.common.cores import usable_cores
from modelkiln_serve.common.errors import GateError, InputError
from modelkiln_serve.engines.base import Image, ImagePrompt, RefusedError, Tokenizer
from modelkiln_serve.engines.llamacpp.devices import find_device
from modelkiln_serve.engines.llamacpp.loading import log_callback, take_errors
from modelkiln_serve.engines.llamacpp.tiles import Tile, TiledPrompt
from modelkiln_serve.engines.pixels import rgb_bytes
from modelkiln_serve.model.spec import ModelSpec


class _Chunks:
    """Holds an image's chunks. Without `pixels`, they tell their sizes and cannot be encoded."""

    def __init__(self, projector: Any, image: Image, pixels: bytes | None) -> None:
        self.image = image
        data = ctypes.cast(ctypes.c_char_p(pixels), ctypes.POINTER(ctypes.c_uint8))
        bitmap = mtmd.mtmd_bitmap_init(image.width, image.height, data)
        marker = mtmd.mtmd_get_marker(projector)
        text = mtmd.mtmd_input_text(marker, len(marker), False, True)
        chunks = mtmd.mtmd_input_chunks_init()
        weakref.finalize(self, mtmd.mtmd_input_chunks_free, chunks)
        bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap)
        status = mtmd.mtmd_tokenize(projector, chunks, ctypes.byref(text), bitmaps, 1)
        mtmd.mtmd_bitmap_free(bitmap)
        if status:
            message = f"This model cannot read an image of {image.width} x {image.height} pixels"
            raise RefusedError(f"{message}: {take_errors()}.", "messages", "invalid_image")
        count = mtmd.mtmd_input_chunks_size(chunks)
        self.items = [mtmd.mtmd_input_chunks_get(chunks, index) for index in range(count)]


class Projector:
    def __init__(self, spec: ModelSpec, model: Any, threads: int | None) -> None:
        if spec.projector is None:
            raise InputError(f"{spec.path} is a vision model, and has no projector (mmproj) file")
        mtmd.mtmd_helper_log_set(log_callback, None)
        params = mtmd.mtmd_context_params_default()
        params.use_gpu = spec.device != "CPU"
        params.device = find_device(spec.device).handle if params.use_gpu else None
        params.n_threads = threads or usable_cores()
        # Its own warm-up reserves memory for a huge image; the server's runs a real one.
        params.warmup = params.print_timings = False
        self._handle = mtmd.mtmd_init_from_file(os.fsencode(spec.projector), model, params)
        if not self._handle:
            raise GateError(f"llama.cpp cannot load {spec.projector}: {take_errors()}")
        if not mtmd.mtmd_support_vision(self._handle):
            raise GateError(f"{spec.projector} holds no vision encoder")
        self._open: _Chunks | None = None

    def tokenize(self, prompt: ImagePrompt, tokenizer: Tokenizer) -> TiledPrompt:
        """Tokenizes a prompt from its images' sizes alone, so refusing a long one costs nothing."""
        ids = TiledPrompt()
        ids += tokenizer.start_ids(prompt.texts[0])
        ids += tokenizer.encode(prompt.texts[0], add_special=False)
        for image, text in zip(prompt.images, prompt.texts[1:], strict=True):
            self._add_image(ids, image)
            ids += tokenizer.encode(text, add_special=False)
        if ids and ids[-1] < 0:
            raise RefusedError("The prompt must not end with an image.", "messages")
        return ids

    def read(self, tile: Tile, context: Any, slot: int, position: int) -> str | None:
        """Puts the tile in the slot's KV cache. Returns the reason if it cannot be encoded."""
        if self._open is None or self._open.image is not tile.image:
            try:
                self._open = _Chunks(self._handle, tile.image, rgb_bytes(tile.image))
            except RefusedError as error:
                return str(error).rstrip(".")
        chunk = self._open.items[tile.chunk]
        if mtmd.mtmd_encode_chunk(self._handle, chunk):
            return f"the projector could not encode an image: {take_errors()}"
        status = mtmd.mtmd_helper_decode_image_chunk(
            *(self._handle, context, chunk, mtmd.mtmd_get_output_embd(self._handle)),
            *(position, slot, llama_cpp.llama_n_batch(context)),
            *(ctypes.byref(llama_cpp.llama_pos()), mtmd.mtmd_helper_post_decode_callback(), None),
        )
        if status:
            raise RuntimeError(f"an image failed to decode with status {status}: {take_errors()}")
        return None

    def _add_image(self, ids: TiledPrompt, image: Image) -> None:
        digest = int.from_bytes(hashlib.sha256(image.data).digest()[:16])
        chunks = _Chunks(self._handle, image, None)
        for index, chunk in enumerate(chunks.items):
            count = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
            if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
                tokens = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.c_size_t())
                ids += tokens[:count]
            else:
                positions = mtmd.mtmd_input_chunk_get_n_pos(chunk)
                ids.tiles[len(ids)] = Tile(image, index, count, positions)
                ids += [-1 - digest - index] * count
