"""Cutting a batch into microbatches, and joining what the step gives for them."""
