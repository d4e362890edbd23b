"""From stores to scores and rankings, a block of training rows at a time. Nothing here imports torch."""
