"""The model to convert: finding it, fetching it, and computing its reference outputs."""
