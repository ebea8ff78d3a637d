"""As a program: prints the text families of both converters that its transformers can build."""

import json
import sys

import optimum.exporters.openvino.model_configs  # noqa: F401  (registers the architectures)
from optimum.exporters.tasks import TasksManager
from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from modelkiln.formats.gguf.toolchain import converter_folder


def main():
    sys.path[:0] = [str(converter_folder()), str(converter_folder() / "gguf-py")]
    from conversion import TEXT_MODEL_MAP

    types = TasksManager._LIBRARY_TO_SUPPORTED_MODEL_TYPES["transformers"]
    traced = {t for t in types if "text-generation-with-past" in types[t].get("openvino", ())}
    # A model that also sees stands here by its decoder, and an alias by what it means.
    decoders = {
        family: architecture
        for family, architecture in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()
        if CONFIG_MAPPING[family].model_type == family
        and "text_config" not in CONFIG_MAPPING[family].sub_configs
    }
    converted = {family for family in decoders if decoders[family] in TEXT_MODEL_MAP}
    names = set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
    listed = {
        "openvino": sorted(traced),
        "gguf": sorted(converted),
        "buildable": sorted(decoders),
        "others": [
            name for name in TEXT_MODEL_MAP if name.endswith("CausalLM") and name not in names
        ],
    }
    print(json.dumps(listed))


if __name__ == "__main__":
    main()
