"""Translates OpenAI's requests into engine requests, and an engine's deltas into its replies."""
