"""What a model computes, measured."""
