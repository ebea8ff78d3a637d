"""Computes embeddings and rerank scores with an IR, in padded batches.

GenAI's own pipelines for these silently truncate a long input, and count no tokens.
"""

from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino_genai

from modelkiln_serve.common.documents import read_optional_json
from modelkiln_serve.common.errors import GateError, InputError
from modelkiln_serve.engines.base import ChatFormat, Tokenizer
from modelkiln_serve.engines.control_tokens import encode_with_cuts, is_control_token
from modelkiln_serve.engines.encoder import Encoder, Floats, Input
from modelkiln_serve.engines.openvino.pairs import PairLayout
from modelkiln_serve.model.device import Device
from modelkiln_serve.model.files import IR_FILE
from modelkiln_serve.model.settings import Pooling
from modelkiln_serve.model.spec import ModelSpec
from modelkiln_serve.model.task import detect_task


class EncodeOnlyTokenizer(Tokenizer):
    """A tokenizer that cannot decode, since an encoder's folder need not hold a detokenizer."""

    def __init__(self, folder: Path) -> None:
        for name in ("openvino_tokenizer.xml", "openvino_tokenizer.bin"):
            if not (folder / name).is_file():
                raise GateError(f"{folder} has no {name}; export the model again")
        try:
            self._tokenizer = openvino_genai.Tokenizer(folder)
        except RuntimeError as error:
            raise GateError(f"OpenVINO cannot load the tokenizer in {folder}: {error}") from error
        self._folder = folder
        self.size = read_optional_json(folder / "config.json").get("vocab_size", 0)
        self.stop_ids, self.chat_format = frozenset(), ChatFormat(None)

    def encode(self, text: str, *, add_special: bool) -> list[int]:
        ids = self._tokenizer.encode(text, add_special_tokens=add_special).input_ids
        return list(ids.data[0].tolist())

    def decode(self, ids: list[int]) -> str:
        raise GateError(f"{self._folder} has no openvino_detokenizer.xml; export the model again")

    def piece(self, token: int) -> bytes:
        return self.decode([token]).encode()

    def is_special(self, token: int) -> bool:
        return not self.decode([token])


class IrEncoder(Encoder):
    """An embedding or rerank model in an IR folder. Pooling is done here, in NumPy."""

    def __init__(self, spec: ModelSpec, threads: int | None) -> None:
        super().__init__(spec)
        if spec.task == "embeddings" and spec.serving.pooling is None:
            raise InputError(
                f"{spec.path} does not say how its tokens are pooled into one vector; copy "
                "1_Pooling/config.json from its source, or export it with modelkiln"
            )
        self._tokenizer = EncodeOnlyTokenizer(spec.path)
        self.vocabulary_size = self._tokenizer.size
        if spec.task == "rerank":
            self.control_tokens = frozenset(
                token["content"]
                for token in read_optional_json(spec.path / "tokenizer.json").get(
                    "added_tokens", []
                )
                if is_control_token(token["content"], special=token["special"])
            )
        if detect_task(spec.path).has_dense and not self.steps.dense:
            raise InputError(
                f"{spec.path} lacks its source's Dense layers; export it with modelkiln"
            )
        self._pairs = None if self.pooling else PairLayout(spec.path)
        # A classifier made from a decoder finds an input's end by this token.
        self._pad = read_optional_json(spec.path / "config.json").get("pad_token_id") or 0
        # An NPU compiles fixed shapes only.
        on_npu = Device.parse(spec.device).is_npu
        self._shape = (spec.serving.parallel, spec.serving.context) if on_npu else None
        model = _compile(spec, self._shape, threads)
        self._request = model.create_infer_request()
        self._input_names = [port.any_name for port in model.inputs]
        self._output = _find_output(model, spec, bool(self._pairs))

    def encode(self, text: str, *, add_special: bool) -> list[int]:
        return encode_with_cuts(self._tokenizer.encode, text, add_special=add_special)

    def join(self, query: list[int], document: list[int]) -> Input:
        return self._pairs.join(query, document) if self._pairs else super().join(query, document)

    def forward(self, batch: list[Input]) -> Floats:
        shape = self._shape or (len(batch), max(len(one.ids) for one in batch))
        ids = np.full(shape, self._pad, np.int64)
        mask, types = np.zeros_like(ids), np.zeros_like(ids)
        for row, one in enumerate(batch):
            ids[row, : len(one.ids)] = one.ids
            mask[row, : len(one.ids)] = 1
            types[row, : len(one.ids)] = one.types or 0
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
        inputs["position_ids"] = np.tile(np.arange(shape[1], dtype=np.int64), (shape[0], 1))
        wanted = {name: inputs[name] for name in self._input_names}
        output: Floats = self._request.infer(wanted, share_outputs=True)[self._output][: len(batch)]
        if self._pairs:
            # With two classes, the difference is the logit of the second: "relevant".
            return output if output.shape[1] == 1 else output[:, 1:] - output[:, :1]
        pooled = (output[i, one.unpooled : len(one.ids)] for i, one in enumerate(batch))
        return np.stack([_pool(tokens, self.pooling) for tokens in pooled])


def _pool(tokens: Floats, pooling: Pooling | None) -> Any:
    return tokens.mean(axis=0) if pooling == "mean" else tokens[0 if pooling == "cls" else -1]


def _compile(spec: ModelSpec, shape: tuple[int, int] | None, threads: int | None) -> Any:
    core = openvino.Core()
    properties = {"INFERENCE_NUM_THREADS": threads} if threads and spec.device == "CPU" else {}
    try:
        model = core.read_model(spec.path / IR_FILE)
        if shape:
            model.reshape({port.any_name: list(shape) for port in model.inputs})
        return core.compile_model(model, spec.device, properties)
    except RuntimeError as error:
        reason = " ".join(str(error).split())[-500:]
        raise GateError(f"OpenVINO cannot load {spec.path} on {spec.device}: {reason}") from error


def _find_output(model: Any, spec: ModelSpec, rerank: bool) -> Any:
    # The second name is that of an export through sentence-transformers.
    names = {"logits"} if rerank else {"last_hidden_state", "token_embeddings"}
    for port in model.outputs:
        shape = port.get_partial_shape()
        if port.names & names and (not rerank or (len(shape) == 2 and shape[1] in (1, 2))):
            return port
    what = "one or two logits for an input" if rerank else "a last_hidden_state output"
    raise GateError(f"{spec.path} cannot serve {spec.task}: that needs {what}")
