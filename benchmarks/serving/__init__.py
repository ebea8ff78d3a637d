"""Serving speed: the bundled server against llama-server and against the bare engines."""
