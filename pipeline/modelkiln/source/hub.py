"""A model on the Hugging Face Hub, pinned to one commit."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
from huggingface_hub import (
    HfApi,
    errors,
    hf_hub_download,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils import tqdm

from modelkiln.common.progress import Advance
from modelkiln.source.origin import FolderOrigin, Origin
from modelkiln.source.weight_files import StoredTensor, read_safetensors
from modelkiln_serve.common.errors import InputError, MachineError

_TIMEOUT_SECONDS = 30
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


@contextmanager
def _explained(model: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise MachineError(
            f"{model} is gated: accept its terms at https://huggingface.co/{model}, then {_LOG_IN}"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{model} has no revision {revision!r}; check its branches") from error
    except (errors.HFValidationError, errors.RepositoryNotFoundError) as error:
        raise _not_found(model) from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status == 404:
            raise _not_found(model) from error
        remedy = f"check the id and your access ({_LOG_IN})" if status < 429 else "try again later"
        raise MachineError(f"the Hub answered {status} for {model}; {remedy}") from error
    except (httpx.HTTPError, errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        raise MachineError(
            f"cannot reach the Hub for {model}, and it is not in the local cache; check the "
            f"network and HF_HUB_OFFLINE, or give a folder ({type(error).__name__})"
        ) from error


def _not_found(model: str) -> InputError:
    return InputError(
        f"{model} is neither a folder here nor a model on the Hub; check the spelling, or for a "
        f"private model {_LOG_IN}"
    )


class HubOrigin(Origin):
    def __init__(self, model: str, revision: str | None) -> None:
        self.label = self.default_name = self.model_id = self._model = model
        with _explained(model, revision):
            try:
                info = HfApi().model_info(model, revision=revision, timeout=_TIMEOUT_SECONDS)
                self.commit = info.sha
                self.files = sorted(file.rfilename for file in info.siblings or [])
                for name in {"config.json", "adapter_config.json"}.intersection(self.files):
                    # Only a download by the revision's name tells the cache what that name means.
                    hf_hub_download(model, name, revision=revision)
            except (httpx.TransportError, errors.OfflineModeIsEnabled):
                cached = Path(snapshot_download(model, revision=revision, local_files_only=True))
                self.commit, self.files = cached.name, FolderOrigin(cached).files

    def is_local(self, name: str) -> bool:
        return isinstance(try_to_load_from_cache(self._model, name, revision=self.commit), str)

    def fetch(self, names: list[str], advance: Advance | None = None) -> list[Path]:
        shares = dict.fromkeys(names, 0.0)

        def download(name: str) -> Path:
            class Bar(tqdm):
                def __init__(self, *arguments: Any, **options: Any) -> None:
                    super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

                def update(self, n: float | None = 1) -> None:
                    shares[name] += (n or 0) / (self.total or 1)
                    if advance:
                        advance(sum(shares.values()), len(names))

            return Path(hf_hub_download(self._model, name, revision=self.commit, tqdm_class=Bar))

        with _explained(self._model, self.commit):
            # One at a time, so that Ctrl-C ends a download at once.
            return [download(name) for name in names]

    def headers(self, names: list[str]) -> list[StoredTensor] | None:
        if all(map(self.is_local, names)):
            return [tensor for path in self.fetch(names) for tensor in read_safetensors(path)]
        try:
            with ThreadPoolExecutor(8) as pool:
                return [tensor for part in pool.map(self._remote_header, names) for tensor in part]
        except (httpx.HTTPError, errors.SafetensorsParsingError, OSError, ValueError):
            return None

    def _remote_header(self, name: str) -> list[StoredTensor]:
        header = HfApi().parse_safetensors_file_metadata(self._model, name, revision=self.commit)
        return [
            StoredTensor(key, tuple(info.shape), info.dtype, name)
            for key, info in header.tensors.items()
        ]
