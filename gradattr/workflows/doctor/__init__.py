"""`gradattr doctor`: what this machine has, and whether the fast paths are right on it."""
