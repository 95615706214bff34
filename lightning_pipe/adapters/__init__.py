"""Making the parts of the Trainer aware of stages: steps, logging, data, precision."""
