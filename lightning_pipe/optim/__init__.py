"""From gradients to new weights: reduction, sharding and offload."""
