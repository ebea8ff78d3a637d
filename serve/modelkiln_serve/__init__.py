"""The OpenAI-compatible server, and the types of the files that it reads. Internal."""
