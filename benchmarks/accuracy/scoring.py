"""Mean KL(source || artifact) over the whole vocabulary, through the real runtime."""

import hashlib
import json
import statistics
import sys
import sysconfig
from functools import cached_property, partial
from pathlib import Path

import torch
from transformers import AutoTokenizer

from modelkiln.quantize.checkpoints import load_checkpoint, save_checkpoint
from modelkiln.quantize.inputs import SEARCH_TEXTS
from modelkiln.source.describe_model import describe_model
from modelkiln.source.model import SourceModel
from modelkiln.source.prompts import quality_texts
from modelkiln.source.spec import SourceSpec
from modelkiln.stages.cache import cache_dir
from modelkiln_serve.common.documents import read_text
from modelkiln_serve.model.digest import file_sha256
from tests.support.logits import window_logits

KINDS, MEAN = ("prose", "code", "chat"), "mean"
WINDOW, UNSCORED = 256, 64
_PROSE_WINDOWS = 8
_CODE_FILES = ("argparse.py", "heapq.py", "logging/handlers.py", "json/decoder.py")


def weights_file(path: Path) -> Path:
    """Returns a GGUF file itself, or the weights in an IR's folder."""
    return path / "openvino_model.bin" if path.is_dir() else path


def _spread(ids: list[int], count: int) -> list[list[int]]:
    count = max(1, min(count, len(ids) // WINDOW))
    return [ids[index * len(ids) // count :][:WINDOW] for index in range(count)]


class Scorer:
    """None of these texts is calibrated on, and a size budget is searched without any of them."""

    def __init__(self, source: Path, prose: Path | None) -> None:
        self.source = source
        tokenizer = AutoTokenizer.from_pretrained(source)
        tokenizer.model_max_length = sys.maxsize  # Whole texts are cut into windows below.
        built_in = quality_texts(None) + quality_texts(None, SEARCH_TEXTS)
        text = read_text(prose) if prose else "\n".join(t for k, t in built_in if k == "prose")
        library = Path(sysconfig.get_path("stdlib"))
        files = (tokenizer.encode(read_text(library / name)) for name in _CODE_FILES)
        chats = (json.loads(text) for kind, text in built_in if kind == "chat")
        self.windows = {
            "prose": _spread(tokenizer.encode(text), _PROSE_WINDOWS),
            "code": [ids[len(ids) // 2 :][:WINDOW] for ids in files],
            "chat": [tokenizer.apply_chat_template(chat)["input_ids"][:WINDOW] for chat in chats],
        }
        self.flat = [(kind, window) for kind in KINDS for window in self.windows[kind]]

    def _file(self, about: object, suffix: str) -> Path:
        (folder := cache_dir() / "accuracy-benchmark" / "scores").mkdir(parents=True, exist_ok=True)
        key = hashlib.sha256(f"{about} {self.flat}".encode()).hexdigest()
        return folder / f"{key[:32]}.{suffix}"

    @cached_property
    def reference(self) -> list[torch.Tensor]:
        if not (file := self._file(self.source, "safetensors")).is_file():
            save_checkpoint(file, {str(n): each for n, each in enumerate(self._source_logprobs())})
        saved = load_checkpoint(file)
        return [saved[str(number)] for number in range(len(saved))]

    def _source_logprobs(self) -> list[torch.Tensor]:
        model = SourceModel.open(SourceSpec(self.source, describe_model(self.source, False)))
        rows = (list(range(UNSCORED, len(window))) for _, window in self.flat)
        with torch.no_grad():
            return model.run([partial(model.logprobs, ids, next(rows)) for _, ids in self.flat])

    def score(self, path: Path) -> dict[str, float]:
        """Returns the KL on each kind of text, and their mean. Equal weights are scored once."""
        if not (file := self._file(file_sha256(weights_file(path)), "json")).is_file():
            file.write_text(json.dumps(self._measure(path)))
        scores = json.loads(file.read_text())
        return scores | {MEAN: statistics.mean(scores.values())}

    def _measure(self, path: Path) -> dict[str, float]:
        all_logits = window_logits(path, [window for _, window in self.flat])
        divergences: dict[str, list[torch.Tensor]] = {kind: [] for kind in KINDS}
        for (kind, _), source, logits in zip(self.flat, self.reference, all_logits, strict=True):
            artifact = torch.from_numpy(logits[UNSCORED:]).log_softmax(-1)
            divergences[kind].append((source.exp() * (source - artifact)).sum(-1))
        return {kind: torch.cat(values).mean().item() for kind, values in divergences.items()}
