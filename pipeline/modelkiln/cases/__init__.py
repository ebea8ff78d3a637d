"""Reads the user's own prompts and expectations, and judges replies by them."""
