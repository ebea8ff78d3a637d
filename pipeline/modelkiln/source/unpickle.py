"""A job: pickled weights become safetensors, so that only one reader ever opens a pickle."""

import pickle
from pathlib import Path

import torch
from safetensors.torch import save_file

from modelkiln.source.weight_files import SourceError


def to_safetensors(path: Path, destination: Path, trust_remote_code: bool) -> None:
    try:
        state = torch.load(path, map_location="cpu", weights_only=not trust_remote_code)
    except pickle.UnpicklingError as error:
        raise SourceError(
            f"{path.name} is damaged, or is a pickle that runs code when opened; save it as "
            "safetensors, or set source.trust_remote_code if you trust it"
        ) from error
    except (RuntimeError, EOFError, OSError) as error:
        if "allocate memory" in str(error):
            raise MemoryError from error
        raise SourceError(
            f"{path.name} is cut short or damaged: {str(error)[:200]}; download or save it again"
        ) from error
    if not isinstance(state, dict):
        raise SourceError(f"{path.name} holds a {type(state).__name__}, not named tensors")
    tensors, seen = {}, set()
    for name, tensor in state.items():
        if isinstance(tensor, torch.Tensor):
            # Safetensors refuses tensors that share memory, as a tied head does.
            storage = tensor.untyped_storage().data_ptr()
            tensors[name] = (tensor.clone() if storage in seen else tensor).contiguous()
            seen.add(storage)
    save_file(tensors, destination, metadata={"format": "pt"})
