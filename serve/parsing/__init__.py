"""Finds reasoning and tool calls in the text of a reply, as it streams."""
