"""Implements OpenAI's Responses protocol, without stored state."""
