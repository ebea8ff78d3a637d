"""Recipes: the strict models, the YAML reader, and the command line's overrides."""
