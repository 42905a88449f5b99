"""What people look at: the model card, the map of bits and the plot of evaluations."""
