"""Tells which part of a model a tensor belongs to, and strips trainers' wrappers from its name."""

import re

# torch.compile, FSDP and activation checkpointing wrap any module; DDP and PEFT, the whole model.
_WRAPPER = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
    r"|^(_orig_mod\.)?(module\.|base_model\.model\.)+"
)


def wrapper_in(name: str) -> str | None:
    return match[0] if (match := _WRAPPER.search(name)) else None


def unwrapped(name: str) -> str:
    return unwrapped(_WRAPPER.sub("", name)) if wrapper_in(name) else name


def is_audio_tensor(name: str) -> bool:
    return bool(re.search("audio|speech|talker|token2wav|code2wav", name))


def is_vision_tensor(name: str) -> bool:
    """Tells whether a vision model's tensor belongs to its vision tower or projector."""
    return bool(
        re.search("vision|visual|projector|connector|image_", name)
    ) and not is_audio_tensor(name)


def is_text_tensor(name: str) -> bool:
    return not is_vision_tensor(name) and not is_audio_tensor(name)


def text_name(name: str) -> str:
    """Renames a tensor of a vision model's decoder to what a text model would call it."""
    bare = re.sub(r"^((model|language_model|text_model|thinker)\.)+", "", name)
    return bare if bare.startswith(("lm_head", "mtp.")) else f"model.{bare}"


def new_name(name: str, text_only: bool) -> str | None:
    """Returns a tensor's name in the normalised checkpoint, or None if it is left out."""
    if not text_only:
        return unwrapped(name)
    return text_name(unwrapped(name)) if is_text_tensor(name) else None
