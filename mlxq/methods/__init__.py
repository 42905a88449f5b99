"""The ways to get codes that need a walk through the model."""
