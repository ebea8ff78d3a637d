"""The user's own prompts and expectations: reading them, and judging a reply."""
