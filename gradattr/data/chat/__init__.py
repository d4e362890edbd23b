"""Renders conversations as text, with a Jinja chat template or with one of the built-in formats."""
