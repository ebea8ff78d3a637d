# yaml-language-server: $schema=../../recipes/schema.json
source:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  adapter: ./lora
name: acme/bot
targets:
  - {format: gguf, quant: Q4_K_M, effort: fast}
serve: {context: 1024}
gates:
  cases: cases.csv
  min_tokens_per_second: 5
