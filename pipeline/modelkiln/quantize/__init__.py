"""Calibrates and quantizes a source's matrices, for any format.

`steps.solve` takes each layer through these steps. docs/solver.md gives the reasons.

1. `sensitivity` runs the text forward and back, and `accumulator` sums each matrix's Hessian.
2. `solver` hands each matrix, with its damped `hessian`, to `gptq`.
3. `gptq` rounds it to the levels of one of the `codecs`, with error `feedback`.
4. The format's `writer` puts the result into the file.
"""
