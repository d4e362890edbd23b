"""Finds the row of the user's data that each recorded sequence came from."""
