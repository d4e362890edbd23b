"""The script behind every figure in docs/benchmarks.md. Run `python -m benchmarks` for the list."""
