"""Size against KL divergence: `effort: best` beside the stock quantizers."""
