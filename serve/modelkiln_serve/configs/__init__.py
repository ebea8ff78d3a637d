"""Reads the serving configs of a repository. The pipeline writes them."""
