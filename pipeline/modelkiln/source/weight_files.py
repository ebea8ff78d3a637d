"""Finds the files that hold a checkpoint's weights, and reads their headers."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelkiln.common.wording import truncated_list
from modelkiln_serve.common.errors import InputError

SAFETENSORS, PICKLE = "model.safetensors", "pytorch_model.bin"
INDEX_SUFFIX = ".index.json"
# The types of float weights, and of tables such as position ids and masks.
UNQUANTIZED_TYPES = ("F64", "F32", "F16", "BF16", "I64", "BOOL")
_ITEM_BYTES = {"F64": 8, "I64": 8, "U64": 8, "F32": 4, "I32": 4, "U32": 4}
_ITEM_BYTES |= {"F16": 2, "BF16": 2, "I16": 2, "U16": 2}

_MAX_HEADER_BYTES = 100 * 10**6
_LFS_POINTER = b"version https://git-lfs"
_WEIGHT_FILE = re.compile(r"(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)")


class SourceError(InputError):
    """The checkpoint itself is broken. It is reported as a failure of the `source` gate."""


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: tuple[int, ...]
    dtype: str
    file: str
    offset: int = 0
    """Where its bytes start in a local file."""

    @property
    def size(self) -> int:
        return math.prod(self.shape) * _ITEM_BYTES.get(self.dtype, 1)


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise SourceError(
                f"{path.name} is a Git LFS pointer, not the file itself; run `git lfs pull` in "
                "the model's folder, or export by Hub id"
            )


def read_safetensors(path: Path) -> list[StoredTensor]:
    refuse_lfs_pointer(path)
    size = path.stat().st_size
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > min(_MAX_HEADER_BYTES, size - 8):
                raise ValueError(f"its header claims {length} bytes, and the file has {size}")
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        tensors = [_stored(name, entry, path.name, 8 + length) for name, entry in header.items()]
        end = 8 + length + max((entry["data_offsets"][1] for entry in header.values()), default=0)
        if end != size:
            raise ValueError(f"its tensors end at byte {end}, and the file has {size}")
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise SourceError(
            f"{path.name} is cut short or damaged: {error}; download or save it again"
        ) from error
    return tensors


def _stored(name: str, entry: dict[str, Any], file: str, data_start: int) -> StoredTensor:
    (start, end), shape = entry["data_offsets"], tuple(map(int, entry["shape"]))
    tensor = StoredTensor(name, shape, str(entry["dtype"]), file, data_start + start)
    if tensor.dtype in _ITEM_BYTES and end - start != tensor.size:
        raise ValueError(f"{name} has shape {list(tensor.shape)} in {end - start} bytes")
    return tensor


def find_index(files: list[str]) -> str | None:
    """Returns the index or single file that transformers would load, if there is one."""
    order = (SAFETENSORS, SAFETENSORS + INDEX_SUFFIX, PICKLE, PICKLE + INDEX_SUFFIX)
    return next((name for name in order if name in files), None)


def shards_of(index: dict[str, Any], index_name: str, files: list[str]) -> list[str]:
    places = index.get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(f, str) for f in places.values()):
        raise SourceError(f"{index_name} has no valid weight_map; download or save it again")
    shards = sorted(set(places.values()))
    if missing := [shard for shard in shards if shard not in files or "/" in shard]:
        raise SourceError(
            f"{index_name} lists {len(shards)} shards, and these are missing: "
            f"{truncated_list(missing, 8)}; download or copy them again"
        )
    return shards


def unreferenced_weights(files: list[str], used: list[str]) -> list[str]:
    """Lists the weight files that an older save left behind.

    Files in the other format do not count, since it is normal to publish both.
    """
    suffix = Path(used[0]).suffix if used else ""
    stray = (name for name in files if _WEIGHT_FILE.fullmatch(name) and name.endswith(suffix))
    return [name for name in stray if name not in used]
