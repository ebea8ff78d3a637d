# yaml-language-server: $schema=schema.json
# Its own name, a memory budget, tighter limits, and an 8-bit variant beside the 4-bit one.
source:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
  revision: main
name: acme/support-bot
targets:
  - {format: gguf, quant: Q4_K_M, default: true}
  - {format: gguf, quant: Q8_0, serve: {parallel: 2}, gates: {max_kl: 0.02}}
serve:
  context: 2048
  max_tokens: 512
  memory: 2GB
gates:
  max_kl: 0.2
