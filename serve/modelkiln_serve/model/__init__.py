"""Describes what a model is and how it is served. Both packages read these types."""
