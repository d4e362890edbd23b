"""Computes a gradient vector for each row of a data set, and writes the vectors to a store.

Start with `collect.py`, which has the steps of `gradattr collect`, and `collector.py`, which has the loop over
batches. `spec.py` describes which gradient is computed. Everything about following a training run is in `follow/`.
"""
