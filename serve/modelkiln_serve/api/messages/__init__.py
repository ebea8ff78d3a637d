"""Implements Anthropic's Messages protocol."""
