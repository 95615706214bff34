"""Connects Lightning's Trainer to the pipeline: the strategy's hooks for setup, data, steps, updates and saving."""
