# yaml-language-server: $schema=schema.json
# It has no chat template, so it is served for /v1/completions only.
source: distilbert/distilgpt2
targets:
  - {format: openvino, quant: int8}
  - {format: gguf, quant: Q8_0}
