"""Renders a chat template, and finds reasoning and tool calls in a reply as it streams."""
