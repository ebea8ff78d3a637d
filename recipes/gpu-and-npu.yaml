# yaml-language-server: $schema=schema.json
# Export with --defer-smoke where these devices are absent, then run `modelkiln smoke` on a
# machine that has them. Only the deferred export has been run: no GPU or NPU was at hand.
source: HuggingFaceTB/SmolLM2-360M-Instruct
targets:
  - {format: openvino, quant: int4, device: GPU}
  - {format: openvino, quant: int4, device: NPU, serve: {context: 1024}}
