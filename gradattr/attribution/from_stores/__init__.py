"""Scores computed from stored gradients, without loading a model. Start reading at scoring.py."""
