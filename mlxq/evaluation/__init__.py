"""Checks and scores of finished folders."""
