"""Samples a model's replies to prompts, and judges which of them show a behaviour. Used by trace and evaluate."""
