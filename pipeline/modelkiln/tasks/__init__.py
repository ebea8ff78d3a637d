"""Generates and judges the built-in tasks, and runs lm-evaluation-harness's."""
