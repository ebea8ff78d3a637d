# yaml-language-server: $schema=schema.json
# Not run here. An image's tokens count toward the context.
source: Qwen/Qwen2.5-VL-7B-Instruct
targets:
  - {format: openvino, quant: int4}
  - {format: gguf, quant: Q4_K_M}
serve: {context: 8192, parallel: 2}
