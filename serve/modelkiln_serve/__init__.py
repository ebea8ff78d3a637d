"""Holds the bundled server, and the types of the files that it reads. It has no public API."""
