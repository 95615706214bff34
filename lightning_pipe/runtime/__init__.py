"""Evaluates a step's graph across the ranks, on microbatches, forward and backward. Knows nothing of Lightning."""
