# yaml-language-server: $schema=schema.json
# Each tensor gets the precision that a budget is best spent on.
source: HuggingFaceTB/SmolLM2-135M-Instruct
targets:
  # The most accurate GGUF of at most 92 MB.
  - {format: gguf, quant: auto, max_size: 92MB, variant: small}
  # The smallest IR that stays within a KL of 0.04.
  - {format: openvino, quant: auto, max_kl: 0.04, variant: faithful}
