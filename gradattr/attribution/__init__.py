"""Scores of training rows against targets: from stores, from the model itself, and from words."""
