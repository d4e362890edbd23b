"""Scores and stores for people to read: notebook displays, frames, plots and reports."""
