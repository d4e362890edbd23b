"""Unused, and removed once nothing imports it."""

StoredResult = StoredRow = discard = reusable_results = None
