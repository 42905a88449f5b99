"""Text to tokens, the block walk, and what it measures."""
