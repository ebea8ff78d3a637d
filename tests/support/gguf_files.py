"""Takes a GGUF apart with the `gguf` package and writes it again, to plant faults in it."""

import copy
from dataclasses import dataclass
from functools import cache

import gguf
import numpy as np


@dataclass
class GgufParts:
    metadata: dict
    """Each key's value, and its list of types."""
    tensors: dict
    """Each tensor's array (of bytes, if it is quantized), and its type."""

    def set(self, key, value, kind=None):
        self.metadata[key] = [value, [kind] if kind is not None else self.metadata[key][1]]

    def value(self, key):
        return self.metadata[key][0]

    def add_floats(self, name, *shape):
        self.tensors[name] = [np.ones(shape, np.float32), gguf.GGMLQuantizationType.F32]

    def write(self, path, **options):
        writer = gguf.GGUFWriter(path, self.value("general.architecture"), **options)
        for key, (value, types) in self.metadata.items():
            if not key.startswith("GGUF.") and key != "general.architecture":
                writer.add_key_value(key, value, types[0], types[-1] if len(types) > 1 else None)
        for name, (data, kind) in self.tensors.items():
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


@cache
def _read(path):
    reader = gguf.GGUFReader(path)
    return GgufParts(
        {key: [field.contents(), field.types] for key, field in reader.fields.items()},
        {tensor.name: [np.array(tensor.data), tensor.tensor_type] for tensor in reader.tensors},
    )


def gguf_parts(path):
    return copy.deepcopy(_read(path))
