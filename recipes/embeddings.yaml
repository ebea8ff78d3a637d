# yaml-language-server: $schema=schema.json
# The task, the pooling and the normalisation are read from the model.
source: sentence-transformers/all-MiniLM-L6-v2
targets:
  - {format: openvino, quant: int8}
  - {format: gguf, quant: Q8_0}
