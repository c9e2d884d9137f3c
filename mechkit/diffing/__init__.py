"""What a fine-tune changed: on which tokens, in which parts, and along which direction."""
