"""Training Flax models with swarms, gradients or both, and pruning them as they train."""
