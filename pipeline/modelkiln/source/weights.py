"""A job: checks that every weight is finite, and generates one greedy reply."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers.modeling_utils  # Imported here once, not in every forked job.
import transformers.models.auto.modeling_auto
from safetensors import safe_open
from transformers import (
    GenerationConfig,
)

from modelkiln.common.wording import grouped
from modelkiln.source import prompts
from modelkiln.source.describe_tokenizer import load_tokenizer, render
from modelkiln.source.precision import compute_in_float32
from modelkiln.source.reference import (
    SAMPLE_VALUES,
    GreedyReply,
    ModelInfo,
    NextToken,
    NextTokens,
    Reference,
)
from modelkiln.source.tensor_names import is_text_tensor
from modelkiln.source.weight_files import SourceError
from modelkiln.stages.children import report_progress
from modelkiln_serve.model.task import TASKS, TaskConfig, detect_task

_F16_MAX = 65504
_REPLY_TOKENS = 24
_SURE = 0.5
_PLACES, _LIKELIEST = 24, 20


def model_class(task_config: TaskConfig) -> Any:
    return getattr(transformers, TASKS[task_config.backbone].transformers_class)


def load_model(folder: Path, trust_remote_code: bool) -> Any:
    """In its stored precision, mapped from the files, and never with a weight made up."""
    task_config = detect_task(folder)
    model, loading = model_class(task_config).from_pretrained(
        folder,
        dtype=stored_dtype(folder),
        trust_remote_code=trust_remote_code,
        output_loading_info=True,
    )
    if missing := [name for name in loading["missing_keys"] if not name.startswith("pooler.")]:
        raise SourceError(f"transformers finds no weights for {grouped(missing)}")
    return model.eval()


def needs_cache(model: Any) -> bool:
    """Layers that share an earlier one's keys find them only in the cache."""
    return bool(getattr(model.config.get_text_config(), "num_kv_shared_layers", 0))


def stored_dtype(folder: Path) -> Any:
    """The config's own `dtype` can be stale, and would round the weights."""
    with safe_open(min(folder.glob("*.safetensors")), "pt") as file:
        kinds = {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    if {"F16", "BF16"} <= kinds:
        return torch.float32
    return torch.bfloat16 if "BF16" in kinds else torch.float16 if "F16" in kinds else torch.float32


def _scan(folder: Path, info: ModelInfo) -> tuple[dict[str, list[float]], list[str]]:
    """The samples, and the uniform vectors, of `Reference`."""
    wanted = set(map(info.plain_name, info.saved_tensors | info.loaded_tensors))
    samples, uniform, broken, huge = {}, [], [], []
    files = sorted(folder.glob("*.safetensors"))
    for number, path in enumerate(files):
        report_progress(number, len(files) + 1)
        with safe_open(path, "pt") as file:
            for stored in file.keys():  # noqa: SIM118
                name = info.plain_name(stored)
                spellings = name, f"{info.prefix}.{stored}", stored.removeprefix(f"{info.prefix}.")
                name = next((each for each in spellings if each in wanted), name)
                tensor = file.get_tensor(stored)
                if name not in wanted or not tensor.is_floating_point() or not tensor.numel():
                    continue
                if not tensor.dim() and name.endswith(("_min", "_max")):
                    continue  # A clamp's bound may be infinite.
                extremes = torch.stack(tensor.aminmax()).float()
                if not extremes.isfinite().all():
                    broken.append(stored)
                elif extremes.abs().max() > _F16_MAX:
                    huge.append(stored)
                elif tensor.dim() == 1 and extremes[0] == extremes[1]:
                    uniform.append(name)
                elif tensor.dim() == 2 and ".experts." not in name and is_text_tensor(name):
                    values = tensor[0, :SAMPLE_VALUES].float().tolist()
                    samples[name] = [float(f"{value:.3g}") for value in values]
    if broken:
        raise SourceError(f"NaN or infinity in {grouped(broken)}; use an earlier checkpoint")
    if huge:
        raise SourceError(
            f"{grouped(huge)} holds values beyond f16's range ({_F16_MAX}), which the runtimes "
            "would turn into infinity; use an earlier checkpoint"
        )
    return samples, uniform


def _greedy_turn(model: Any, tokenizer: Any, info: ModelInfo) -> GreedyReply:
    facts = info.tokenizer
    messages = [{"role": "user", "content": prompts.SHORT_QUESTION}] if facts.template else None
    text = render(tokenizer, messages) if messages else prompts.PLAIN_PROMPT
    prompt = tokenizer.encode(text, add_special_tokens=not messages)
    model.generation_config = GenerationConfig()
    output = model.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        max_new_tokens=_REPLY_TOKENS,
        eos_token_id=facts.stop_ids or None,
        pad_token_id=0,
        return_dict_in_generate=True,
        output_logits=True,
    )
    reply = output.sequences[0, len(prompt) :].tolist()
    stopped = reply[-1] in facts.stop_ids
    reply = reply[:-1] if stopped else reply
    certainty = output.logits[-1][0].float().softmax(-1)[facts.stop_ids].sum()
    return GreedyReply(
        messages=messages,
        prompt_ids=prompt,
        reply_ids=reply,
        reply=tokenizer.decode(reply, skip_special_tokens=True),
        ends=stopped and bool(certainty > _SURE),
    )


def _next_tokens(model: Any, tokenizer: Any) -> NextTokens:
    ids = tokenizer.encode(prompts.CONTINUED_TEXT)[: 2 * _PLACES]
    logits = model(torch.tensor([ids]), use_cache=needs_cache(model)).logits
    logprobs = logits[0].float().log_softmax(-1)
    places = []
    for length in range(max(1, len(ids) - _PLACES), len(ids)):
        values, tokens = (part.tolist()[::-1] for part in logprobs[length - 1].topk(_LIKELIEST))
        # A runtime may show a special token that transformers hides, as llama.cpp does gpt-oss's.
        rounded = {
            tokenizer.decode([token], skip_special_tokens=hidden).strip(): round(value, 2)
            for token, value in zip(tokens, values, strict=True)
            for hidden in (True, False)
        }
        places.append(NextToken(length=length, logprobs=rounded))
    return NextTokens(text_ids=ids, places=places)


@contextmanager
def _watching_calls(model: Any) -> Iterator[list[str]]:
    """Yields a list that ends up with the weights of the modules that were not called."""
    called: set[Any] = set()
    names: list[str] = []
    for module in model.modules():
        module.register_forward_hook(lambda module, *_: called.add(module))
    yield names
    for prefix, module in model.named_modules():
        if module not in called:
            names += [name for name, _ in module.named_parameters(prefix, recurse=False)]


@torch.inference_mode()  # type: ignore[untyped-decorator]
def examine(folder: Path, info: ModelInfo, trust_remote_code: bool) -> Reference:
    samples, uniform = _scan(folder, info)
    reference = Reference(info=info, samples=samples, uniform=uniform, turn=None)
    if not info.task_config.is_encoder:
        tokenizer = load_tokenizer(folder, trust_remote_code)
        model = load_model(folder, trust_remote_code)
        # A model that keeps some parts in float32 may not run beside 16-bit ones on a CPU.
        if is_mixed := len({parameter.dtype for parameter in model.parameters()}) > 1:
            compute_in_float32(model)
        reference.turn = _greedy_turn(model, tokenizer, info)
        if not is_mixed:
            compute_in_float32(model)
        with _watching_calls(model) as uncalled:
            reference.next_tokens = _next_tokens(model, tokenizer)
        reference.unused = [info.plain_name(name) for name in uncalled if is_text_tensor(name)]
    return reference
