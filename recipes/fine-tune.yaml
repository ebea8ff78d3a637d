# yaml-language-server: $schema=schema.json
# A LoRA adapter, merged into its base. Put the folder that PEFT saved beside this file.
source:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  adapter: ./my-adapter
name: acme/tuned-bot
chat_template: |-
  {% for message in messages %}<|im_start|>{{ message.role }}
  {{ message.content }}<|im_end|>
  {% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
stop_tokens: ["<|im_end|>"]
targets:
  - {format: gguf, quant: Q4_K_M, split_size: 64MB}
