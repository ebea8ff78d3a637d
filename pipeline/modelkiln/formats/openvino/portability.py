"""Changes an exported IR so that other servers and older releases run it as ours does.

It runs inside the exporter's jobs. An input that was right before gives the same output afterwards.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino_tokenizers  # noqa: F401  (registers its operations)
from openvino import opset13 as ops


@cache
def _core() -> openvino.Core:
    """It must outlive its models, since it holds the library of the tokenizer's operations."""
    return openvino.Core()


@contextmanager
def _edited(xml: Path) -> Iterator[Any]:
    model = _core().read_model(xml)
    yield model
    model.validate_nodes_and_infer_types()
    # The weights are mapped from the file that is being replaced.
    with tempfile.TemporaryDirectory(dir=xml.parent) as folder:
        openvino.save_model(model, Path(folder, xml.name), compress_to_fp16=False)
        for file in Path(folder).iterdir():
            file.replace(xml.with_name(file.name))


def remove_truncation_switch(tokenizer_xml: Path) -> None:
    """GenAI before 2026.4 crashes unless Truncate's length is a constant. It adds the switch."""
    with _edited(tokenizer_xml) as model:
        for truncate in (op for op in model.get_ops() if op.get_type_name() == "Truncate"):
            length = truncate.inputs()[-3]
            if (select := length.get_source_output().get_node()).get_type_name() == "Select":
                length.replace_source_output(select.input_value(2))  # The one for "off".
        for sink in [sink for sink in model.get_sinks() if sink.get_variable_id() == "truncation"]:
            model.remove_sink(sink)
            model.remove_variable(model.get_variable_by_id("truncation"))


def _integer(value: int) -> Any:
    return ops.constant(np.int64(value))


def _positions(model: Any) -> tuple[Any, Any]:
    """0, 1, 2, ... for each row of the input, and the last of them."""
    shape = ops.shape_of(model.input("input_ids"))
    length = ops.gather(shape, _integer(1), _integer(0))
    row = ops.range(_integer(0), length, _integer(1), "i64")
    return ops.broadcast(row, shape), ops.subtract(length, _integer(1))


def _input_names(model: Any) -> list[str]:
    return [name for port in model.inputs for name in port.names]


def compute_position_ids(xml: Path) -> None:
    """OpenVINO Model Server takes an encoder's third input for token types, and gives no fourth."""
    if "position_ids" not in _input_names(_core().read_model(xml)):
        return
    with _edited(xml) as model:
        port, positions = model.input("position_ids"), _positions(model)[0]
        for reader in port.get_target_inputs():
            reader.replace_source_output(positions.output(0))
        model.remove_parameter(port.get_node())


def accept_doubled_separator(xml: Path, separator: int, document_type: int) -> None:
    """For a reranker that was trained on `[CLS] query [SEP] document [SEP]`.

    OpenVINO Model Server writes the middle [SEP] twice, and every token type as 0. In such a row
    the graph now moves the document one place to the left, and gives it its type.
    """
    with _edited(xml) as model:
        names = set(_input_names(model)) & {"input_ids", "attention_mask", "token_type_ids"}
        given = {name: model.input(name) for name in sorted(names)}
        readers = {name: port.get_target_inputs() for name, port in given.items()}
        (places, last), zero, one = _positions(model), _integer(0), _integer(1)
        ids, mask = given["input_ids"], given["attention_mask"]

        def flag(condition: Any) -> Any:
            return ops.convert(condition, "i64")

        def moved(values: Any, by: Any) -> Any:
            """What stands `by` places to the right; 0 beyond either end."""
            wanted = ops.add(places, by)
            inside = ops.minimum(ops.maximum(wanted, zero), last)
            return ops.gather_elements(values, inside, 1) * flag(ops.equal(wanted, inside))

        is_separator = flag(ops.equal(ids, _integer(separator)))
        # At a row's end, two separators are a rightly written empty document.
        doubled = is_separator * moved(is_separator, _integer(-1)) * moved(mask, one)
        if "token_type_ids" in given:
            doubled *= flag(ops.equal(ops.reduce_max(given["token_type_ids"], one, True), zero))
        shift = ops.minimum(ops.cum_sum(doubled, one), one)
        mended = {"input_ids": moved(ids, shift), "attention_mask": moved(mask, shift)}
        if "token_type_ids" in given:
            mended["token_type_ids"] = ops.add(
                given["token_type_ids"], shift * _integer(document_type)
            )
        for name, values in mended.items():
            for reader in readers[name]:
                reader.replace_source_output(values.output(0))
