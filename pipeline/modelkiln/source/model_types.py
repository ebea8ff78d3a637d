"""A job that asks transformers, in any version, whether it knows a model type.

It is a module of its own because `describe_model.py` cannot be imported with transformers 4.
"""

from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES


def knows(model_type: str) -> bool:
    return model_type in CONFIG_MAPPING_NAMES
