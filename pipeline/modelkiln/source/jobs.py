"""The modules that only a child process may import."""

from typing import TYPE_CHECKING

from modelkiln.stages.children.lazy import lazy_modules

if TYPE_CHECKING:
    from modelkiln.source import (
        answer_benchmarks,
        answer_cases,
        answer_tasks,
        decoder_logprobs,
        describe_model,
        describe_tokenizer,
        encoder_outputs,
        generate,
        merge,
        model_types,
        repair_files,
        rewrite_weights,
        sentence_model,
        suspects,
        torch_device,
        unpickle,
        weights,
    )
else:
    __getattr__ = lazy_modules(__package__)
