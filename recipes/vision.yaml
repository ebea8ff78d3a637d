# yaml-language-server: $schema=schema.json
# A GGUF with its projector. OpenVINO GenAI cannot run this architecture.
source: HuggingFaceTB/SmolVLM-256M-Instruct
targets:
  - {format: gguf, quant: Q8_0}
