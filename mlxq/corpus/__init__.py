"""Files, datasets and self-written text, as windows of tokens."""
