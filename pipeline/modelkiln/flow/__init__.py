"""Takes a recipe from its plan to its published artifacts. Start at `export.py`."""
