"""Following the rows of a batch through the step, to get from its microbatches what the whole batch would give."""
