"""Calls `training_step` and the other step hooks, and handles their losses, logged values, metrics and timing."""
