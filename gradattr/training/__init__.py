"""The warm-up trainer: one plain loop over torch's engines and DeepSpeed."""
