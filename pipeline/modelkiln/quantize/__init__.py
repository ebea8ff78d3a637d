"""Format-neutral accurate quantization: calibration, the solver, its codecs and budgets."""
