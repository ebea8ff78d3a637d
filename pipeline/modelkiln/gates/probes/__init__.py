"""Asking a server real questions over HTTP: the work of the smoke gate."""
