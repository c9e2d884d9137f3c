"""Experiments over prompts and models: conversations, a 2 by 2, and a prompt's parts."""
