"""Picking training rows in order of score, without near-duplicates, for `select`, `audit` and `evaluate`."""
