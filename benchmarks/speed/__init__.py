"""Time and memory, as ratios to the least that the work needs."""
