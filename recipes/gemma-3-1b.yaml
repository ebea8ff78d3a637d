# yaml-language-server: $schema=schema.json
# Not run here. The model is gated: accept its terms on the Hub and set HF_TOKEN.
source: google/gemma-3-1b-it
targets:
  - {format: openvino, quant: int4}
  - {format: gguf, quant: Q4_K_M}
serve: {context: 8192, memory: 6GB}
