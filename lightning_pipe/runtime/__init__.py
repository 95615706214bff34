"""Running batches: microbatches, the executor, the probe and gradient reduction."""
