"""A stage's backward pass."""
