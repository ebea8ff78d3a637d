"""Calibrates and quantizes a source's matrices, for any format.

`steps.solve` takes a file through these steps. docs/solver.md gives the reasons.

1. `sensitivity` runs a part of the text forward and back, and saves each matrix's `stats`.
2. `streams` takes the whole text through a layer, for the source and for the file so far.
3. `hessian` states each matrix's problem from both, and `smoothing` may rescale it.
4. `solver` hands it to `gptq`, which passes errors on by `feedback`, and has `rounding` try
   each scale that one of the `codecs` offers.
5. `layers` gives the result to the format's `writer`, and to the file's stream.
"""
