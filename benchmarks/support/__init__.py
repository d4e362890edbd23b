"""Models, rows and timers that several benchmarks share."""
