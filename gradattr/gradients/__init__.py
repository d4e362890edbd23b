"""Per-example gradients: capture, transforms and optimizer state."""
