"""Choosing rows by their scores, and writing them out."""
