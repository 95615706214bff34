"""The weight update: averaging gradients over replicas, sharding optimizer state, master weights and CPU offload."""
