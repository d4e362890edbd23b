"""Collecting the rows of a recorded training run."""
