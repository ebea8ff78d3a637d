# yaml-language-server: $schema=schema.json
# Not run here. The model is gated: accept its terms on the Hub and set HF_TOKEN.
# Add --defer-smoke on a machine without these devices.
source: meta-llama/Llama-3.2-3B-Instruct
targets:
  - {format: openvino, quant: int4, device: GPU, serve: {context: 8192}}
  - {format: openvino, quant: int4, device: NPU, serve: {context: 1024}}
