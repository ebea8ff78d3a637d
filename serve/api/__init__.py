"""The OpenAI API: requests become jobs, and what the engines say becomes replies."""
