"""One export, from plan to published artifact. Start at `export.py`."""
