"""Runs GGUF models through the C API of llama.cpp."""
