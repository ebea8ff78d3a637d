"""The built-in tasks: items that code generates from a seed and can check."""
