"""The one loop over a model's blocks, and the one over experts, within a memory budget."""
