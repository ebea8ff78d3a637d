"""Manages the repository on disk: artifacts, their manifests and cards, and the serving configs."""
