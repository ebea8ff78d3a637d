"""Exporting on a Ray cluster. Only `driver` and `placement` import Ray."""
