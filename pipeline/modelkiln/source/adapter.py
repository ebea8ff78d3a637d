"""A PEFT adapter: finding its base, and laying its tokenizer and merged weights over that."""

from pathlib import Path

from modelkiln.source import jobs, weight_files
from modelkiln.source.locate import find_origin
from modelkiln.source.origin import Origin
from modelkiln.source.weight_files import SourceError
from modelkiln.stages.cache import installed
from modelkiln.stages.children import JobError
from modelkiln.stages.run import Run
from modelkiln_serve.common.documents import read_json
from modelkiln_serve.common.errors import InputError

ADAPTER_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors"
_EMBEDDING_ENDINGS = (".base_layer.weight", ".modules_to_save.weight", ".weight")


def is_only_an_adapter(origin: Origin) -> bool:
    return ADAPTER_CONFIG in origin.files and not weight_files.find_index(origin.files)


class Adapter:
    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        if ADAPTER_CONFIG not in origin.files:
            raise SourceError(f"{origin.label} has no {ADAPTER_CONFIG}, so it is no PEFT adapter")
        self.config = read_json(origin.fetch([ADAPTER_CONFIG])[0])
        self.base = str(self.config.get("base_model_name_or_path"))
        if self.config.get("peft_type") != "LORA" or _WEIGHTS not in origin.files:
            raise SourceError(
                f"{origin.label} is an adapter for {self.base}, and only LoRA saved as {_WEIGHTS} "
                "can be merged here; merge it into that model first"
            )

    def find_base(self) -> Origin:
        try:
            return find_origin(self.base, self.config.get("revision"))
        except InputError as error:
            raise SourceError(
                f"{self.origin.label} is only an adapter, and its base {self.base} is not to be "
                f"found ({error}); name the base as the source, and this folder as source.adapter"
            ) from error

    def embedding_rows(self) -> int | None:
        """An adapter that added tokens carries the whole resized embedding."""
        for tensor in self.origin.headers([_WEIGHTS]) or []:
            is_table = "embed" in tensor.name or ".wte." in tensor.name
            whole = tensor.name.endswith(_EMBEDDING_ENDINGS) and "lora_" not in tensor.name
            if is_table and whole and "pos" not in tensor.name and len(tensor.shape) == 2:
                return tensor.shape[0]
        return None

    def merged_into(self, base: Path, base_digest: str, trust_remote_code: bool, run: Run) -> Path:
        """A folder with the merged weights and their config."""
        weights = self.origin.fetch([_WEIGHTS])[0]
        weight_files.read_safetensors(weights)
        inputs = base_digest, weights, self.config, installed("peft", "torch", "transformers")

        def merge(folder: Path) -> None:
            job = run.job(jobs.merge.merge, "PEFT", f"Merging the adapter {self.origin.label}")
            try:
                job(base, self.config, weights, self.embedding_rows(), folder, trust_remote_code)
            except JobError as error:
                raise SourceError(f"the adapter does not fit its base: {error}") from error

        return run.stage("merged", inputs, merge).folder
