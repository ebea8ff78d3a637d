"""Exports a tiny model of every text family that either converter lists."""
