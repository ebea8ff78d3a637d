# yaml-language-server: $schema=schema.json
# Not run here. This model has MLP biases, which older llama.cpp builds refuse, so the
# llama-server on your PATH is tried as well: make that the build you deploy.
source: ibm-granite/granite-8b-code-instruct
targets:
  - {format: gguf, quant: Q4_K_M}
serve: {context: 4096, parallel: 4}
gates:
  server_command: llama-server --models-preset llama-server.ini --port {port}
