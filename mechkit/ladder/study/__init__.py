"""A study before any model runs: its file, its items, its plan in tokens, and its cost."""
