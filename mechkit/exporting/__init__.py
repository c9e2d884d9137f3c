"""Edits in the files that other programs read, and back."""
