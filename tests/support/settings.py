"""Tiny models of one family that differ in one setting, and what converting each one gives."""

import json

import torch
from transformers import AutoModelForCausalLM

from modelkiln import KilnError, Progress
from modelkiln.flow.conversion import Conversions
from modelkiln.flow.planning import planned
from modelkiln.recipe.loading import Overrides, load_recipe
from modelkiln.source.fetch import fetch_source
from modelkiln.source.stages import runnable
from modelkiln.source.variations import settings_of
from modelkiln.stages.run import start_run
from tests.support.families import SIZES, tiny_config

_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_ROPES = {
    "rope_theta": {"rope_theta": 500.0},
    "partial_rotary_factor": {"partial_rotary_factor": 0.5},
    "rope_type=linear": {"rope_type": "linear", "factor": 4.0},
    "rope_type=yarn": _YARN,
    "attention_factor": _YARN | {"attention_factor": 1.0},
    "beta_fast": _YARN | {"beta_fast": 4.0},
    "rope_type=llama3": _YARN
    | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
}
# Values for the settings that halving would not change enough, or that have none to halve.
_BY_NAME = {"eps": 0.05, "softcapping": 2.0, "clip_qkv": 0.5, "limit": 0.5, "sliding_window": 32}


def _other_value(key, value, layers):
    if named := [other for name, other in _BY_NAME.items() if key.endswith(name)]:
        return named[0]
    if isinstance(value, bool):
        return not value
    if isinstance(value, float):
        return value / 2
    if isinstance(value, int):
        return value + 1 if value < 2 else value // 2
    if "act" in key and isinstance(value, str):
        return "gelu" if value == "silu" else "silu"
    if isinstance(value, list):
        return value[::-1] if len(value) == layers else [0]
    return SIZES.get(key)


def changes_of(family):
    """Gives, by a name that starts with its key, each change of one setting that can be tried."""
    config, changes = tiny_config(family), {}
    for (key, *inner), value in settings_of(config).items():
        other = _other_value(key, value, config.num_hidden_layers)
        if not inner and other not in (None, value):
            changes[key] = {key: other}
    if "use_sliding_window" in changes:
        changes["use_sliding_window"] |= {"sliding_window": 32, "max_window_layers": 2}
    if rope := getattr(config, "rope_parameters", None):
        for name, keys in _ROPES.items():
            if "full_attention" in rope:
                changed = rope | {"full_attention": rope["full_attention"] | keys}
            else:
                changed = rope | keys
            changes[name] = {"rope_parameters": json.loads(json.dumps(changed))}
    return changes


@torch.no_grad()
def logprobs_of(folder):
    """Scores a seeded text with plain transformers."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = torch.randint(10, 600, (1, 200), generator=torch.Generator().manual_seed(0))
    return model(ids, use_cache=False).logits[0, 8::4].log_softmax(-1)


def conversion_of(source, format):
    """Plans and converts, and gives the gate's findings; or the error that came before them."""
    recipe = load_recipe(str(source), Overrides(format=format))
    try:
        with start_run(Progress()) as run, planned(recipe, run) as plan:
            checkpoint, (target,) = runnable(fetch_source(plan.source, run), run), plan.targets
            return Conversions(plan, checkpoint, run).prove(target)
    except KilnError as error:
        return error
