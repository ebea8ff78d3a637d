# yaml-language-server: $schema=schema.json
# GGUF gets this kind of model wrong, and is refused.
source: cross-encoder/ms-marco-MiniLM-L6-v2
targets:
  - {format: openvino, quant: int8}
