"""This package implements `gradattr audit`, which looks for bad training rows without needing a target."""
