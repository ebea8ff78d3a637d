"""GGUF, through llama.cpp's converter and quantizer."""
