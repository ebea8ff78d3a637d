"""Holds the report that a command returns, and renders it for people and for CI."""
