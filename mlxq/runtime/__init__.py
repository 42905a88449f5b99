"""A model in memory, ready to run: its weights, its experts on disk, a draft model, and ranks."""
