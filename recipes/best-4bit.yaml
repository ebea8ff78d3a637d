# yaml-language-server: $schema=schema.json
# The usual 4-bit files, at the usual size and speed, but much closer to the source.
# The targets share one calibration, which is most of the time taken.
source: HuggingFaceTB/SmolLM2-135M-Instruct
targets:
  - {format: openvino, quant: int4, effort: best}
  - {format: gguf, quant: Q4_0, effort: best}
