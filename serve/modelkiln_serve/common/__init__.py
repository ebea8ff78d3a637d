"""Holds the small parts that every layer of both packages may use."""
