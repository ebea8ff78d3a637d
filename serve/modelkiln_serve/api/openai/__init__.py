"""OpenAI's protocol: its requests become engine requests, and deltas its replies."""
