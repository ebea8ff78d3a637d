"""One small codec for each block layout."""
