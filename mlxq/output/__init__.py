"""Writes a folder safely, describes it, and uploads it."""
