"""The plan that loses least at a given size."""
