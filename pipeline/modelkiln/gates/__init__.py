"""Holds the gates, one to a file. docs/gates.md says what each proves."""
