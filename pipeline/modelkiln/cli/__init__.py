"""Implements the command line: each verb parses its options, calls a function and prints."""
