"""Scores from unprojected gradients, which need both a model and the scoring checkpoint."""
