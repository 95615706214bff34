"""State by parameter name, to and from disk. It knows the shape of Lightning's checkpoint dict, but no Trainer."""
