"""Saves and loads Lightning's checkpoint dict when each rank has only some of the weights and optimizer state."""
