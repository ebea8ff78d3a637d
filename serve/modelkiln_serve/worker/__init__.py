"""Holds the child processes: the engine that runs one model, and the renderer of prompts."""
