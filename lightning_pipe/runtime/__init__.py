"""Runs any function over microbatches, forward and backward. Knows nothing of Lightning."""
