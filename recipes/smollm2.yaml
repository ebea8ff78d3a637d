# yaml-language-server: $schema=schema.json
# One model in both formats, for the CPU.
source: HuggingFaceTB/SmolLM2-135M-Instruct
targets:
  - format: openvino
    quant: int4
  - format: gguf
    quant: Q4_K_M
