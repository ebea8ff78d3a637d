"""The model to convert: finding it, fetching it, and learning what it should do."""
